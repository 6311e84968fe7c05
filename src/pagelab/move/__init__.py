"""Moves a running cluster to another block size or major version, with a short pause."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
