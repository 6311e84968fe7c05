"""PostgreSQL at any block size, and a lab that proves what a change costs."""

__version__ = "0.1.0"
