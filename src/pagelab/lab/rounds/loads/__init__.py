"""The rounds of a concurrent load: long-lived clients, sides that take turns in slices, and steady state."""
