"""Rewrites tables and sequences for another block size."""
