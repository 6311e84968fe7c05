"""Runs PostgreSQL's own regression tests on a build, and explains the differences."""
