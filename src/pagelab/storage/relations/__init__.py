"""Describes one relation and examines its contents: index entries, value sizes and lost rows."""
