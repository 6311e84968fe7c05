"""One variant's server within one round, and how each kind of workload is timed on it."""
