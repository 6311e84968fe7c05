"""Predicts how many times a VACUUM will read a table's indexes."""
