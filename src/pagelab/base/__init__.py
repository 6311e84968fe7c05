"""What every other package stands on. Each module is used directly, and needs only the standard library."""
