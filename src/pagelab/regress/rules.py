"""The reasons why a statement's output may differ in a sound build. No rule looks at a test's name.

A rule applies only if it finds its evidence in the statement and in both outputs.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pagelab.geometry import DEFAULT_BLOCK_SIZE, INDEX_ENTRY_CAP_BYTES, Geometry
from pagelab.regress.statement_output import StatementOutput
from pagelab.regress.statements import ScriptStatement, Words

_ACTUAL_ROWS = re.compile(r"actual (?:time=\S+ )?rows=(\S+)")
_CONDITION = re.compile(r"\s*(?:[\w -]*(?:Cond|Filter)|Output): ")
_LITERAL = re.compile(r"'[^']*'|(?<![\w$.])(?<!Plan )\d[\d.]*")
_MESSAGE_KIND = re.compile(r"[A-Z]+:  (?:[^\W\d]\w* ?)*")
_PAGE_WORDS = re.compile(
    r"\b(ctid|tablesample|block_size|relpages|relallvisible|relallfrozen|reltoastrelid"
    r"|pg_(relation|table|indexes|total_relation|database)_size|pg_column_(size|compression|toast_chunk_id)"
    r"|brin_(de)?summarize_\w+|gin_clean_pending_list|\w+_blks_\w+|pg_stat_get_\w*blocks\w*"
    r"|get_raw_page|(bt|hash|gin|gist|brin)_\w*(page|metap|bitmap)\w*|pgstat(tuple|\w*index)\w*|pg_relpages"
    r"|pg_freespace|pg_visibility\w*|pg_prewarm|pg_stat_io)\b"
)
_TOO_LARGE = (
    ("max_row_bytes", r"row is too big: size (\d+), maximum size (\d+)"),
    ("max_index_entry_bytes", r"index row size (\d+) exceeds btree version \d maximum (\d+)"),
    ("", r"(?:index row|SP-GiST inner tuple) size (\d+) exceeds (?:hash )?maximum (\d+)"),
    ("", r"index row requires (\d+) bytes, maximum size is (\d+)"),
)
_OPTION_RANGE = re.compile(
    r'value (-?\d+) out of bounds for option "(?:toast_tuple_target|siglen|numranges)"\n'
    r'DETAIL:  Valid values are between "\d+" and "(\d+)"'
)
_LISTS_SIZES = re.compile(r"\\d[imstvESx]*\+")  # psql's \d+, \dt+ and their like.
_OUT_OF_BUFFERS = "no empty local buffer available"
_SMALLEST_SHARE_OF_A_PAGE = 64  # No limit that comes from the page is a smaller part of it.


@dataclass(frozen=True)
class Mismatch:
    statement: ScriptStatement
    definitions: Sequence[ScriptStatement]  # These define the routines, views and variables that it uses.
    expected: StatementOutput
    actual: StatementOutput
    block_size: int

    @property
    def query(self) -> ScriptStatement:
        """Return the statement that produces the rows: for FETCH or EXECUTE, the DECLARE or PREPARE."""
        is_indirect = self.statement.words[:1] in (("fetch",), ("execute",))
        return next(iter(self.definitions), self.statement) if is_indirect else self.statement

    @property
    def differs_only_in_rows(self) -> bool:
        return (
            self.expected.is_table
            and self.expected.columns == self.actual.columns
            and sorted(self.expected.messages) == sorted(self.actual.messages)
        )


def is_another_plan(mismatch: Mismatch) -> bool:
    """Accept different EXPLAIN output, also through a routine, if the actual row counts still agree."""
    explains = any("explain" in each.names for each in (mismatch.statement, *mismatch.definitions))
    if not (explains and mismatch.differs_only_in_rows):
        return False
    before, after = mismatch.expected, mismatch.actual
    if len(before.columns) > 1:
        counted = [at for at, name in enumerate(before.columns) if name == "actual"]
        return len(before.rows) == len(after.rows) and _columns_agree(mismatch, counted)
    if not (before.rows and after.rows):
        return False
    if _ACTUAL_ROWS.findall(before.rows[0]) != _ACTUAL_ROWS.findall(after.rows[0]):
        return False
    return _nodes(before) != _nodes(after) or _constants(before) == _constants(after)


def _nodes(plan: StatementOutput) -> list[str]:
    return [row.partition(" (")[0].rstrip() for row in plan.rows if row is plan.rows[0] or "->" in row]


def _constants(plan: StatementOutput) -> set[str]:
    """Return the constants in a plan. The same nodes with different constants mean a wrong computation."""
    return {literal for row in plan.rows if _CONDITION.match(row) for literal in _LITERAL.findall(row)}


def is_another_order(mismatch: Mismatch) -> bool:
    """Accept the same rows and messages in another order. Under ORDER BY, only ties may be reordered."""
    before, after, query = mismatch.expected, mismatch.actual, mismatch.query
    if not query.names & {"select", "table", "returning", "copy", "update", "delete", "merge", "insert"}:
        return False
    if _message_kinds(before) != _message_kinds(after):
        return False
    if not before.is_table:
        return sorted(before.lines) == sorted(after.lines) and not query.sort_keys and not before.errors
    if not mismatch.differs_only_in_rows or sorted(before.rows) != sorted(after.rows):
        return False
    if before.rows == after.rows:
        return True
    keys = [_column_of(key, query, before.columns) for key in query.sort_keys]
    return None not in keys and _columns_agree(mismatch, [key for key in keys if key is not None])


def _message_kinds(output: StatementOutput) -> list[str]:
    """Return each message's severity and first words, without the values that vary with row order."""
    return [match[0] for line in output.messages if (match := _MESSAGE_KIND.match(line))]


def _column_of(key: Words, query: ScriptStatement, columns: list[str]) -> int | None:
    if len(key) == 1 and key[0].isdigit():
        return int(key[0]) - 1 if 0 < int(key[0]) <= len(columns) else None
    if len(key) == 1 and columns.count(key[0]) == 1:
        return columns.index(key[0])
    items = query.select_list
    if len(items) == len(columns):
        return next((at for at, item in enumerate(items) if key in (item, item[:-1], item[:-2])), None)
    is_qualified = len(key) == len("a.b") and key[1] == "."
    return columns.index(key[-1]) if is_qualified and columns.count(key[-1]) == 1 else None


def _columns_agree(mismatch: Mismatch, positions: list[int]) -> bool:
    values = mismatch.expected.values(positions)
    return not positions or (values is not None and values == mismatch.actual.values(positions))


def hits_a_page_limit(mismatch: Mismatch) -> bool:
    """Accept an error about a page limit that appeared, vanished or changed, as this block size requires."""
    before = _limit_met(mismatch.expected, DEFAULT_BLOCK_SIZE)
    after = _limit_met(mismatch.actual, mismatch.block_size)
    if after is not None:
        return before is not None or mismatch.block_size < DEFAULT_BLOCK_SIZE
    if before is None or mismatch.actual.errors:
        return False
    needed, limit = before
    return limit != INDEX_ENTRY_CAP_BYTES and needed * DEFAULT_BLOCK_SIZE <= limit * mismatch.block_size


def _limit_met(output: StatementOutput, block_size: int) -> tuple[int, int] | None:
    """Return the size needed and the limit, if the only error is about a true limit of this block size."""
    if len(output.errors) != 1:
        return None
    if option := _OPTION_RANGE.search("\n".join(output.messages)):
        asked, most = map(int, option.groups())
        return (asked, most) if _is_share_of_page(most, block_size) else None
    for name, pattern in _TOO_LARGE:
        if found := re.match(pattern, output.errors[0]):
            needed, limit = map(int, found.groups())
            if name:
                is_right = limit == getattr(Geometry.of(block_size), name)
            else:
                is_right = limit == INDEX_ENTRY_CAP_BYTES or _is_share_of_page(limit, block_size)
            return (needed, limit) if is_right and needed > limit else None
    return None


def _is_share_of_page(limit: int, block_size: int) -> bool:
    return block_size // _SMALLEST_SHARE_OF_A_PAGE <= limit < block_size


def counts_pages(mismatch: Mismatch) -> bool:
    """Accept a query about physical layout. If only some output columns ask, the others must agree."""
    query = mismatch.query
    if {*mismatch.expected.errors, *mismatch.actual.errors} == {_OUT_OF_BUFFERS}:
        return any(_page_word_count(each.words) for each in (query, *mismatch.definitions))
    if _LISTS_SIZES.match(query.text):
        return _without_sizes(mismatch.expected) == _without_sizes(mismatch.actual)
    if "tablesample" in query.names and mismatch.expected.is_table:
        kinds = [set(_message_kinds(output)) for output in (mismatch.expected, mismatch.actual)]
        return mismatch.expected.columns == mismatch.actual.columns and kinds[0] == kinds[1]
    if not mismatch.differs_only_in_rows:
        has_same_outline = _outline(mismatch.expected) == _outline(mismatch.actual)
        return has_same_outline and _page_word_count(query.words) > 0
    items = query.select_list
    asking = [at for at, item in enumerate(items) if _page_word_count(item)]
    elsewhere = _page_word_count(query.words) - sum(map(_page_word_count, items))
    if elsewhere or any(_page_word_count(each.words) for each in mismatch.definitions if each is not query):
        return True
    if not asking or len(items) != len(mismatch.expected.columns):
        return bool(asking)
    return _columns_agree(mismatch, [at for at in range(len(items)) if at not in asking])


def _without_sizes(listing: StatementOutput) -> list[str]:
    """Remove the sizes from a psql listing, and the padding that depends on them."""
    return [re.sub(r"\b\d+ (bytes|[kMG]B)\b| +|--+", "", line) for line in listing.lines]


def _outline(output: StatementOutput) -> set[str]:
    """Return the lines without the values of expanded output and the block numbers in messages."""
    return {re.sub(r"^-\[ RECORD.*| *\| .*|(?<=block number )\d+", "", line) for line in output.lines}


def _page_word_count(words: Words) -> int:
    return len(_PAGE_WORDS.findall(" ".join(words)))
