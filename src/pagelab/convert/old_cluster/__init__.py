"""Opens the old cluster, and reads its relations and its recorded command line."""
