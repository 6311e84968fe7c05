"""The layout of pages, tuples and values on disk."""
