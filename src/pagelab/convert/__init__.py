"""Moves a stopped cluster to another block size by rewriting its pages.

docs/reference/convert.md is the manual.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
