"""Helpers for every other package. Each module is imported directly, and needs only the standard library."""
