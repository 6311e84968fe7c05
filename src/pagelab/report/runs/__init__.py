"""A run of the lab as text, CSV, HTML or a picture."""
