"""A run as it is stored on disk."""
