"""Finds the blockers that can be known before a page is written.

A new check goes into cluster_checks.py if the old cluster's files can answer it, and into server_checks.py if
it needs the new server.
"""
