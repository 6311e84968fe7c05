"""Run real PostgreSQL: initdb, a private server, single-user mode, and the recovery of a backup."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
