"""A history as text, Markdown, CSV, JSON and HTML."""
