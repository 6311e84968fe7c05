"""Measures a study in rounds, on this machine or on others."""
