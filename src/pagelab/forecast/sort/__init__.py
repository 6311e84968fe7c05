"""Predicts what a sort will do with its work_mem."""
