"""Runs PostgreSQL's own regression tests on a build, and explains the differences."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
