"""Turns a SPEC into an installed PostgreSQL, and keeps the installed builds in order."""
