"""Finds the blockers that can be known before a page is written."""
