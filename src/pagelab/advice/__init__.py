"""Which block size to use: what the storage allows, what the data allows, and what measures best."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
