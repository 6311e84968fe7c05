"""Get PostgreSQL's source, and patch it.

To add a way to fetch releases, see `providers`. To add a kind of source=, see `user_source` in `trees`.
"""
