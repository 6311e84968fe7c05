"""What measures a server while it works."""
