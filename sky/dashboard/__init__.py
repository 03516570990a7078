"""The web page of `sky dashboard`, and its server."""
