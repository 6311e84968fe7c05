"""Writes relations anew at another block size. docs/rewriting.md has the design."""
