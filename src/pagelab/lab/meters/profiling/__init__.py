"""Where a change in time comes from: perf samples each side's server, after the timed rounds."""
