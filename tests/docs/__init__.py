"""Runs the commands that the manual shows. pages.py describes how a page says what to run, and where."""
