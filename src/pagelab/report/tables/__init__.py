"""Render a table as text, Markdown, CSV or JSON, or for a terminal."""
