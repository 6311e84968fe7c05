"""Compares all rows of both sides at one point in time, while the leader takes writes."""
