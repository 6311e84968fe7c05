"""Recommends a block size, from what the storage and the data allow and from what measures fastest."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
