"""What makes a server work: SQL statements, pgbench and WAL replay."""
