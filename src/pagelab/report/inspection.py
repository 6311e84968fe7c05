"""An inspection as text: the control data, the databases, their relations and any damage."""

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
            one.name,
            one.encoding,
            _count(one.relations),
            "-" if one.size_bytes is None else format_size(one.size_bytes),
            _count(one.live_rows),
            _count(one.dead_rows),
        ]
        for one in inspection.databases
    ]
    return Table(columns, rows, columns[2:])


def relation_tables(inspection: "Inspection", *, with_system: bool) -> list[Table]:
    """One for each database that has something to show."""
    shown = [one for one in inspection.relations if with_system or not one.is_system or one.damaged_blocks]
    return [
        _relation_table(list(relations), database, inspection.block_size)
        for database, relations in groupby(shown, lambda one: one.database)
    ]


def _relation_table(relations: Sequence["RelationReport"], database: str | None, block_size: int) -> Table:
    def cells(one: "RelationReport") -> dict[str, str | Styled]:
        return {
            "relation": one.qualified_name,
            "kind": _kind(one),
            "blocks": _count(one.blocks),
            "live": _count(one.live_rows),
            "pending": _count(one.pending_rows),
            "dead": _count(one.dead_rows),
            "free": _share(one.free_bytes, one.blocks * block_size),
            "visible": _share(one.all_visible_blocks, one.blocks),
            "frozen": _share(one.all_frozen_blocks, one.blocks),
            "bad sums": _alarm(one.checksum_failures),
            "damaged": _alarm(one.damaged_blocks),
        }

    is_empty = {
        "pending": not any(one.pending_rows for one in relations),
        "bad sums": not any(one.checksum_failures for one in relations),
        "damaged": not any(one.damaged_blocks for one in relations),
    }
    columns = [name for name in cells(relations[0]) if not is_empty.get(name)]
    rows = [[row[name] for name in columns] for row in map(cells, _in_families(relations))]
    title = "Shared catalogs" if database is None else f'Database "{database}"'
    if is_empty["bad sums"] and relations[0].checksum_failures is not None:
        title += ": no checksum failures"
    return Table(columns, rows, columns[2:], title)


def _in_families(relations: Sequence["RelationReport"]) -> list["RelationReport"]:
    """Each table, then its indexes, then its TOAST table with that one's index."""
    by_name = {one.qualified_name: one for one in relations}

    def lineage(one: "RelationReport", depth: int = 2) -> list[tuple[bool, str, str]]:
        table = by_name.get(one.table or "")
        own = (one.kind == "toast table", one.schema, one.name)
        return [*lineage(table, depth - 1), own] if table and depth else [own]

    return sorted(relations, key=lineage)


def damage_table(inspection: "Inspection") -> Table | None:
    rows = [
        [one.qualified_name, damage.file, str(damage.block), damage.reason]
        for one in inspection.relations
        for damage in one.damage
    ]
    notes = [
        f"{one.qualified_name} has {one.damaged_blocks - len(one.damage):,} more damaged blocks."
        for one in inspection.relations
        if one.damaged_blocks > len(one.damage)
    ]
    title = "Damage. The rows of these blocks are not counted."
    return Table(["relation", "file", "block", "problem"], rows, ["block"], title, notes) if rows else None


def _kind(one: "RelationReport") -> str:
    kind = one.access_method if one.kind == "index" else _SHORT_KINDS.get(one.kind, one.kind)
    return f"unlogged {kind}" if one.persistence == "unlogged" else kind or one.kind


def _count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _alarm(value: int | None) -> str | Styled:
    return Styled(_count(value), "bold red") if value else _count(value)


def _share(part: int | None, whole: int) -> str:
    """0% means none and 100% means all, never nearly."""
    if part is None or not whole:
        return "-"
    percent = round(100 * part / whole)
    return "<1%" if percent == 0 < part else ">99%" if percent == 100 and part < whole else f"{percent}%"
