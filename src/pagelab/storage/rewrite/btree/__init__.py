"""Carries B-trees over to another block size without comparing keys."""
