"""Reads and rewrites PostgreSQL's files without a server. docs/reference/storage.md is the manual."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
