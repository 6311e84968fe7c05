"""Predicts the memory that PostgreSQL's sort and VACUUM will use.

docs/reference/forecast.md is the manual.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
