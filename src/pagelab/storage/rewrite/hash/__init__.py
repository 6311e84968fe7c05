"""Carries a hash index over: its stored hash codes are sorted into the buckets of the new block size."""
