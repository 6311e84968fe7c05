"""Rewrites many small tables with their B-trees in one call, since Python would take most of the time.

This is a shortcut for the usual case, built from the same kernels as the general way. It *declines* a table
that has anything to report or to decide, such as damage, a wide row or a TOAST pointer. The general way then
does that table, and words the finding.
"""
