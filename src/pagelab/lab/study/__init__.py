"""What is asked: the variants, workloads, settings, sweeps and patch series of a study."""
