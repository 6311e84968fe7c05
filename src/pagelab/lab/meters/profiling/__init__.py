"""The meter that samples each side's server with perf, to find the functions whose time changed."""
