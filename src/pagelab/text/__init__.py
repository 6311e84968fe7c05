"""Reads what users write: files in any encoding or compression, and SQL."""
