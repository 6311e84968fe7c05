"""Rounds on other machines, through a Dask cluster."""
