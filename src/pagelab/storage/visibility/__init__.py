"""Decides which tuples are live, from their headers and the transaction logs."""
