"""Runs real PostgreSQL: initdb, a private server, single-user mode, and the recovery of a backup."""
