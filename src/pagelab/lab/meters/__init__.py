"""What measures a server while it works. selection.py says how to add a meter."""
