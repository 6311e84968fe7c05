"""A run as one attachment, which its reader can repeat.

A run keeps its `inputs` when it starts. `writing` makes a `manifest` and an `archive` of them, without what
`privacy` finds, and `repeating` turns those back into a study.
"""
