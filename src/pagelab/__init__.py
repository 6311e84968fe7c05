"""PostgreSQL at any block size, and a lab that proves what a change costs.

Each package lists what others may use of it in its `__init__.pyi`. A name is imported on first use, so a
command loads only what it needs. docs/reference/python.md says which names stay the same in later releases.
"""

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    import lazy_loader  # Every dispatched psql imports this file, and must not wait for a library.

    find, _, names = lazy_loader.attach_stub(__name__, __file__)
    return names if name == "__all__" else find(name)
