"""Real PostgreSQL: sources, builds, clusters and running servers."""
