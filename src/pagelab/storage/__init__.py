"""PostgreSQL's files, read without a server."""
