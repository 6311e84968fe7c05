"""Cuts TOAST values and large objects into chunks of another size."""
