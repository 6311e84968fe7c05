"""A run as one attachment, which its reader can repeat.

A run keeps its `inputs` when it starts. `packing` gives them a `manifest`, `writing` puts both into an
`archive` unless `privacy` objects, and `repeating` turns that back into a study.
"""
