"""Carries a GIN index over to another block size."""
