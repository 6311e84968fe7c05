"""The description of a study: its variants, workloads, settings, sweeps and patch series."""
