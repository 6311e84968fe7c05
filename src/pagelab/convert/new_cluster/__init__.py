"""Builds the new data directory under a hidden name, and publishes it when it is whole."""
