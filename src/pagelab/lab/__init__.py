"""The lab: variants, workloads, rounds, statistics and stored runs."""
