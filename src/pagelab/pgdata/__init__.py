"""The small files of a data directory, and what each major version of PostgreSQL can do."""
