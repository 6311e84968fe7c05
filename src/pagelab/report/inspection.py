"""Shows an inspection as text: the control data, the databases, their relations and any damage."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from pagelab.base.units import exact_size, format_size
from pagelab.report.tables.table import Styled, Table

if TYPE_CHECKING:
    from pagelab.storage import Inspection, RelationReport

_SHORT_KINDS = {"materialized view": "matview", "toast table": "toast"}


def control_text(inspection: "Inspection") -> str:
    control, sizes = inspection.control, inspection.control.format
    epoch, xid = divmod(control.next_full_xid, 1 << 32)
    facts = {
        "cluster": f"{inspection.path}: PostgreSQL {control.major}, {control.state}",
        "block size": f"{exact_size(sizes.block_size)}, in segments of {exact_size(sizes.segment_bytes)}",
        "WAL block size": f"{exact_size(sizes.wal_block_size)}, "
        f"in segments of {exact_size(control.wal_segment_bytes)}",
        "checksums": "on" if control.checksum_version else "off",
        "system identifier": control.system_identifier,
        "last checkpoint": "{:X}/{:X}".format(*divmod(control.checkpoint_lsn, 1 << 32)),
        "transactions": f"oldest {control.oldest_xid}, next {xid} of epoch {epoch}",
        "multixacts": f"oldest {control.oldest_multi}, next {control.next_multi}",
    }
    return "\n".join(f"{name:<19}{value}" for name, value in facts.items())


def database_table(inspection: "Inspection") -> Table:
    columns = ["database", "encoding", "relations", "size", "live rows", "dead rows"]
    rows = [
        [
            database.name,
            database.encoding,
            _count(database.relations),
            "-" if database.size_bytes is None else format_size(database.size_bytes),
            _count(database.live_rows),
            _count(database.dead_rows),
        ]
        for database in inspection.databases
    ]
    return Table(columns, rows, columns[2:])


def relation_tables(inspection: "Inspection", *, with_system: bool) -> list[Table]:
    shown = [
        report
        for report in inspection.relations
        if with_system or not report.is_system or report.damaged_blocks
    ]
    return [
        _relation_table(list(relations), database, inspection.block_size)
        for database, relations in groupby(shown, lambda report: report.database)
    ]


def _relation_table(relations: Sequence["RelationReport"], database: str | None, block_size: int) -> Table:
    def cells(report: "RelationReport") -> dict[str, str | Styled]:
        return {
            "relation": report.qualified_name,
            "kind": _kind(report),
            "blocks": _count(report.blocks),
            "live": _count(report.live_rows),
            "pending": _count(report.pending_rows),
            "dead": _count(report.dead_rows),
            "free": _share(report.free_bytes, report.blocks * block_size),
            "visible": _share(report.all_visible_blocks, report.blocks),
            "frozen": _share(report.all_frozen_blocks, report.blocks),
            "bad checksums": _alarm(report.checksum_failures),
            "damaged": _alarm(report.damaged_blocks),
        }

    is_empty = {
        "pending": not any(report.pending_rows for report in relations),
        "bad checksums": not any(report.checksum_failures for report in relations),
        "damaged": not any(report.damaged_blocks for report in relations),
    }
    columns = [name for name in cells(relations[0]) if not is_empty.get(name)]
    rows = [[row[name] for name in columns] for row in map(cells, _grouped_by_table(relations))]
    title = "Shared catalogs" if database is None else f'Database "{database}"'
    if is_empty["bad checksums"] and relations[0].checksum_failures is not None:
        title += ": no checksum failures"
    return Table(columns, rows, columns[2:], title)


def _grouped_by_table(relations: Sequence["RelationReport"]) -> list["RelationReport"]:
    """Sort so that each table is followed by its indexes, then by its TOAST table and that table's index."""
    by_name = {report.qualified_name: report for report in relations}

    def lineage(report: "RelationReport", depth: int = 2) -> list[tuple[bool, str, str]]:
        table = by_name.get(report.table or "")
        key = (report.kind == "toast table", report.schema, report.name)
        return [*lineage(table, depth - 1), key] if table and depth else [key]

    return sorted(relations, key=lineage)


def damage_table(inspection: "Inspection") -> Table | None:
    rows = [
        [report.qualified_name, damage.file, str(damage.block), damage.reason]
        for report in inspection.relations
        for damage in report.damage
    ]
    notes = [
        f"{report.qualified_name} has {report.damaged_blocks - len(report.damage):,} more damaged blocks."
        for report in inspection.relations
        if report.damaged_blocks > len(report.damage)
    ]
    title = "Damaged blocks. Their rows are not counted."
    return Table(["relation", "file", "block", "problem"], rows, ["block"], title, notes) if rows else None


def _kind(report: "RelationReport") -> str:
    kind = report.access_method if report.kind == "index" else _SHORT_KINDS.get(report.kind, report.kind)
    return f"unlogged {kind}" if report.persistence == "unlogged" else kind or report.kind


def _count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _alarm(value: int | None) -> str | Styled:
    return Styled(_count(value), "bold red") if value else _count(value)


def _share(part: int | None, whole: int) -> str:
    """Format a percentage so that 0% means exactly none and 100% exactly all."""
    if part is None or not whole:
        return "-"
    percent = round(100 * part / whole)
    return "<1%" if percent == 0 < part else ">99%" if percent == 100 and part < whole else f"{percent}%"
