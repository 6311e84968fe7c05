"""Carries what logical replication does not.

Each carrier's `run` makes the follower equal to the leader, and does only what has changed since its last
run. The first runs come before the pause, so that the one inside it has little left to do.
"""
