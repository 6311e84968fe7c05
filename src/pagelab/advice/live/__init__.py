"""Advice from a running server: the `evidence` of its `activity` and `widths`, and the `verdict`."""
