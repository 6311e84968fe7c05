"""Format advice: the data at each block size, the blockers, the limits and the recommendation."""

from collections.abc import Callable, Iterator
from typing import Literal

from pagelab.advice import Advice, DataAtSize, describe_limit_changes
from pagelab.base.units import format_size, short_size
from pagelab.convert import Finding, RelationSize
from pagelab.report.runs.comparison import run_tables
from pagelab.report.server_evidence import server_tables
from pagelab.report.tables.mail import to_mail
from pagelab.report.tables.table import Styled, Table, printable, to_json, to_markdown
from pagelab.report.wal import wal_tables

Format = Literal["text", "markdown", "html", "json"]

_MOST_RELATIONS = 8
_MOST_FINDINGS = 5  # The limit applies to each block size.


def format_advice(advice: Advice, format: Format = "text") -> str:
    if format == "json":
        return to_json(advice)
    if format == "html":
        return _as_html(advice)
    tables = map(to_markdown if format == "markdown" else to_mail, advice_tables(advice))
    commands = "".join(f"    {printable(command)}\n" for command in advice_commands(advice))
    return "\n".join([*tables, *filter(None, [commands])])


def advice_commands(advice: Advice) -> list[str]:
    chosen = advice.recommendation
    return [chosen.command] if chosen.command else list(chosen.next_steps)


def advice_tables(advice: Advice) -> list[Table]:
    chosen = advice.recommendation
    conclusion = Table(["recommendation"], [[Styled(chosen.headline, "bold")]], footnotes=chosen.reasons)
    return [*_data_tables(advice), *(run_tables(advice.run) if advice.run else ()), conclusion]


def _as_html(advice: Advice) -> str:
    from pagelab.report.advice_charts import advice_charts  # These are late, because Jinja is slow to load.
    from pagelab.report.runs.html import Preface, to_html

    chosen = advice.recommendation
    preface = Preface(
        title=f'Block size advice for "{advice.server.conninfo if advice.server else advice.directory}"',
        headline=chosen.headline,
        paragraphs=chosen.reasons,
        tables=_data_tables(advice),
        charts=list(advice_charts(advice)),
        commands=advice_commands(advice),
    )
    return to_html(advice.run, preface)


def _data_tables(advice: Advice) -> list[Table]:
    if advice.server:
        tables = server_tables(advice.server)
    else:
        tables = [
            _sizes_table(advice),
            _relations_table(advice),
            _findings_table(advice),
            _limits_table(advice),
        ]
    return [table for table in (*tables, *(wal_tables(advice.wal) if advice.wal else ())) if table.rows]


def _by_size(
    advice: Advice,
    first: str,
    lines: dict[str, Callable[[DataAtSize], str | Styled]],
    title: str,
    notes: list[str],
) -> Table:
    columns = [first, *(short_size(size.block_size) for size in advice.sizes)]
    rows = [[name, *map(show, advice.sizes)] for name, show in lines.items()]
    return Table(columns, rows, columns[1:], title, notes)


def _sizes_table(advice: Advice) -> Table:
    present = next(size for size in advice.sizes if size.block_size == advice.block_size)
    lines: dict[str, Callable[[DataAtSize], str | Styled]] = {
        "fits": lambda size: _fit(advice, size),
        "tables": lambda size: format_size(size.table_bytes),
        "TOAST": lambda size: format_size(size.toast_bytes),
        "indexes": lambda size: format_size(size.index_bytes),
        "with catalogs": lambda size: format_size(size.total_bytes),
        "change": lambda size: f"{100 * (size.total_bytes / present.total_bytes - 1):+.1f}%",
        "B-tree depth": lambda size: str(size.btree_depth),
        "newly toasted": lambda size: f"{size.moved_values:,}",
        "kept inline": lambda size: f"{size.inline_percent:.1f}%",
        "torn pages": lambda size: size.torn_pages,
    }
    now = short_size(advice.block_size)
    notes = [
        f"Conversion also compacts the data, so the change is against a compacted {now}. Newly toasted: "
        "values moved to TOAST so that their rows fit. Kept inline: the share of table bytes in rows that "
        "are toasted only when next written; workloads see them toasted. Torn pages: see `pagelab probe`."
    ]
    if any(size.unpredicted_index_bytes for size in advice.sizes):
        notes.append("An index that would be rebuilt (? below) is counted at its present size.")
    if any(size.blockers for size in advice.sizes):
        notes.append("Where the data does not fit, the sizes leave out what cannot be written.")
    title = f"{advice.directory} holds {format_size(advice.total_bytes)} at {now}. After a conversion:"
    return _by_size(advice, "", lines, title, notes)


def _possible_blockers(advice: Advice, size: DataAtSize) -> list[Finding]:
    """Return the indexes that must be rebuilt, since only rebuilding shows whether they fit smaller pages."""
    return [each for each in size.warnings if each.kind == "rebuild" and size.block_size < advice.block_size]


def _fit(advice: Advice, size: DataAtSize) -> Styled:
    if size.blockers:
        return Styled("no", "red")
    return Styled("perhaps", "yellow") if _possible_blockers(advice, size) else Styled("yes", "")


def _relations_table(advice: Advice) -> Table:
    def name(relation: RelationSize) -> str:
        qualified = relation.name if relation.schema == "public" else f"{relation.schema}.{relation.name}"
        return f"{relation.database}: {qualified}" if len(databases) > 1 else qualified

    def line(wanted: RelationSize) -> Callable[[DataAtSize], str]:
        def show(size: DataAtSize) -> str:
            found = next((each for each in size.relations if name(each) == name(wanted)), None)
            if found is None or found.is_rebuilt:
                return "?"
            return format_size(found.new_bytes) + (f" ({found.depth})" if found.depth else "")

        return show

    relations = next(size for size in advice.sizes if size.block_size == advice.block_size).relations
    databases = {relation.database for relation in relations}
    lines = {name(each): line(each) for each in relations[:_MOST_RELATIONS] if each.old_bytes}
    return _by_size(advice, "relation", dict(lines), "The largest relations, with each B-tree's depth", [])


def _findings_table(advice: Advice) -> Table:
    def rows(size: DataAtSize) -> Iterator[list[str]]:
        findings = [finding.reason for finding in size.blockers]
        findings += [f"perhaps: {each.reason}. {each.detail}" for each in _possible_blockers(advice, size)]
        yield from ([short_size(size.block_size), finding] for finding in findings[:_MOST_FINDINGS])
        if (rest := len(findings) - _MOST_FINDINGS) > 0:
            yield [short_size(size.block_size), f"and {rest} more"]

    note = "`pagelab convert --check` gives the details, and how to resolve each."
    found = [row for size in advice.sizes for row in rows(size)]
    return Table(["block", "blocker"], found, ["block"], "What would not fit", [note])


def _limits_table(advice: Advice) -> Table:
    lines: dict[str, Callable[[DataAtSize], str | Styled]] = {
        "row": lambda size: f"{size.limits.row:,}",
        "toasted above": lambda size: f"{size.limits.toast_threshold:,}",
        "B-tree entry": lambda size: f"{size.limits.btree_entry:,}",
        "NOTIFY payload": lambda size: f"{size.limits.notify_payload:,}",
        "table": lambda size: format_size(size.limits.table + size.block_size),
    }
    # The notes describe the next smaller size and the largest one, since the others would repeat them.
    sizes = [size.block_size for size in advice.sizes]
    examples = [*[size for size in sizes if size < advice.block_size][-1:], sizes[-1]]
    changes = [note for size in examples for note in describe_limit_changes(advice.block_size, size)]
    notes = list(dict.fromkeys(changes))
    return _by_size(advice, "limit", lines, "Limits that depend on the block size, in bytes", notes)
