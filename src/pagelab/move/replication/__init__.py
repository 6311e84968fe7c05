"""Keeps the follower up to date with the leader, by logical replication."""
