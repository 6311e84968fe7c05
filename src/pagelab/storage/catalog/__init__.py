"""Reads the system catalogs from their pages."""
