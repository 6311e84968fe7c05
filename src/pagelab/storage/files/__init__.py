"""Finds a cluster's files and reads their pages, always read-only."""
