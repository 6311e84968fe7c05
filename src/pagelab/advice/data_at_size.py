"""How a cluster's data would be stored after a conversion to one block size."""

from collections.abc import Iterable
from dataclasses import dataclass

from pagelab.advice.limits import Limits
from pagelab.convert import Finding, RelationSize, Survey
from pagelab.probe import Verdict

_TABLES = ("table", "materialized view")


@dataclass(frozen=True)
class DataAtSize:
    """The sizes of the data after a conversion, which compacts it even at its present block size."""

    block_size: int
    blockers: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    total_bytes: int
    table_bytes: int  # This and the next two leave out the system catalogs.
    toast_bytes: int
    index_bytes: int
    unpredicted_index_bytes: int  # Indexes that would be rebuilt count at their present size.
    btree_depth: int  # The depth of the deepest user index.
    moved_values: int
    inline_rows: int
    inline_percent: float  # The share of table bytes in rows that the next write would toast.
    limits: Limits
    torn_pages: Verdict
    relations: tuple[RelationSize, ...]  # User relations only, the largest first.


def data_at_size(survey: Survey, torn_pages: Verdict) -> DataAtSize:
    largest_first = sorted(survey.relations, key=lambda each: -each.old_bytes)
    relations = [each for each in largest_first if not each.is_system]
    tables = [each for each in relations if each.kind in _TABLES]
    indexes = [each for each in relations if each.kind == "index"]
    return DataAtSize(
        block_size=survey.block_size,
        blockers=tuple(survey.blockers),
        warnings=tuple(survey.warnings),
        total_bytes=survey.new_bytes,
        table_bytes=_bytes(tables),
        toast_bytes=_bytes(each for each in relations if each.kind == "toast table"),
        index_bytes=_bytes(indexes),
        unpredicted_index_bytes=_bytes(each for each in indexes if each.is_rebuilt),
        btree_depth=max((each.depth for each in indexes), default=0),
        moved_values=sum(each.moved_values for each in tables),
        inline_rows=sum(each.inline_rows for each in tables),
        inline_percent=100 * sum(each.inline_bytes for each in tables) / (_bytes(tables) or 1),
        limits=Limits.of(survey.block_size),
        torn_pages=torn_pages,
        relations=tuple(relations),
    )


def _bytes(relations: Iterable[RelationSize]) -> int:
    return sum(each.new_bytes for each in relations)
