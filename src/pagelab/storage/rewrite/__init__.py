"""Rewrites relations for another block size.

docs/internals/rewriting.md has the design. Each kind of relation has a folder. To add an index kind, give
it one beside btree/, which is the model: read the old entries, map their TIDs with `tid_map.renumber`, and
write pages to `context.destination`. Then list its entry point in __init__.pyi and call it from
convert/pages/table_rewriter.py.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
