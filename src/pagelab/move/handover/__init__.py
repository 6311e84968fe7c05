"""Hands the writes over from the leader to the follower, in either direction."""
