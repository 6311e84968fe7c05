"""Runs the storage engine over all relations, to write them or only to measure them."""
