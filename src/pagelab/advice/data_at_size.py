"""What the data in hand would be at one block size."""

from collections.abc import Iterable
from dataclasses import dataclass

from pagelab.advice.limits import Limits
from pagelab.convert import Finding, RelationSize, Survey
from pagelab.probe import Verdict

_TABLES = ("table", "materialized view")


@dataclass(frozen=True)
class DataAtSize:
    """Sizes are after a conversion, which also packs the data. That holds at the present size too."""

    block_size: int
    blockers: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    total_bytes: int
    table_bytes: int  # These three are of the user's own relations.
    toast_bytes: int
    index_bytes: int
    unpredicted_index_bytes: int  # The part of those that is built anew, and counted at its present size.
    btree_depth: int  # Of the user's deepest.
    moved_values: int
    inline_rows: int
    inline_percent: float  # Of the tables' bytes, in whole rows that a new write would toast.
    limits: Limits
    torn_pages: Verdict
    relations: tuple[RelationSize, ...]  # The user's own, the largest first.


def data_at_size(survey: Survey, torn_pages: Verdict) -> DataAtSize:
    own = sorted((each for each in survey.relations if not each.is_system), key=lambda each: -each.old_bytes)
    tables = [each for each in own if each.kind in _TABLES]
    indexes = [each for each in own if each.kind == "index"]
    return DataAtSize(
        block_size=survey.block_size,
        blockers=tuple(survey.blockers),
        warnings=tuple(survey.warnings),
        total_bytes=survey.new_bytes,
        table_bytes=_bytes(tables),
        toast_bytes=_bytes(each for each in own if each.kind == "toast table"),
        index_bytes=_bytes(indexes),
        unpredicted_index_bytes=_bytes(each for each in indexes if each.is_rebuilt),
        btree_depth=max((each.depth for each in indexes), default=0),
        moved_values=sum(each.moved_values for each in tables),
        inline_rows=sum(each.inline_rows for each in tables),
        inline_percent=100 * sum(each.inline_bytes for each in tables) / (_bytes(tables) or 1),
        limits=Limits.of(survey.block_size),
        torn_pages=torn_pages,
        relations=tuple(own),
    )


def _bytes(relations: Iterable[RelationSize]) -> int:
    return sum(each.new_bytes for each in relations)
