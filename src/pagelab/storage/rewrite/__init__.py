"""Writes relations anew at another block size. docs/rewriting.md has the design."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
