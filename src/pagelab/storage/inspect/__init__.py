"""Counts what a cluster holds, and looks for damage."""
