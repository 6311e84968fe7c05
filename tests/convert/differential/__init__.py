"""A differential test of `convert`, in which the old cluster's own server is the oracle.

A seed gives a scenario: settings, tables, their past, and perhaps lost pages. A real server lives through
it. Then a copy of the old cluster and the converted cluster get the same questions and the same writes, and
must give the same answers and the same refusals. `trial.py` has the steps, and `scripts/differential` runs
many seeds.
"""
