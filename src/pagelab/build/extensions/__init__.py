"""Compile extensions for a build of PostgreSQL."""
