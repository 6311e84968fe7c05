"""Measures the commits of a branch against one reference, and finds the steps and the drift."""
