"""The code that all clouds share. docs/guides/clouds.md says how to add a cloud."""
