"""What only the new server can do: adjust the catalogs, try and rebuild indexes, and run amcheck."""

from pagelab.convert.finish.catalogs import tables_to_alter
from pagelab.convert.finish.steps import Finishing, finish_cluster

__all__ = ["Finishing", "finish_cluster", "tables_to_alter"]
