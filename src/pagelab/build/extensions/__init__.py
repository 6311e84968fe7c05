"""Builds extensions for a build of PostgreSQL."""
