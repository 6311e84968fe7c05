"""The data that workloads run on: setup files, dumps and copies of the user's cluster."""
