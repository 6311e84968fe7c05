"""Finds the old cluster's configuration, and translates it for the new one."""
