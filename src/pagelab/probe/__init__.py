"""Finds out whether a page write can be torn on some storage."""
