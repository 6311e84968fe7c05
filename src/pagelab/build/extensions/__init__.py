"""Get, compile, install and remove extensions for a build of PostgreSQL."""
