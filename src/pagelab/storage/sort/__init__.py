"""A stable sort of variable-length records within a memory budget.

docs/reference/storage.md has the design.
"""

from pagelab.storage.sort.keys import BytesKey, IntegerKey
from pagelab.storage.sort.records import Records
from pagelab.storage.sort.sorter import ExternalSort, SortSummary

__all__ = ["BytesKey", "ExternalSort", "IntegerKey", "Records", "SortSummary"]
