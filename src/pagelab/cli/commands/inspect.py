"""`pagelab inspect`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from pagelab import storage
from pagelab.cli.show import (
    JsonFlag,
    progress_display,
    show_json,
    show_notice,
    show_table,
    show_tables,
    show_text,
)
from pagelab.dispatch.data_directories import data_directory_behind
from pagelab.errors import Corrupt, Refused
from pagelab.report import (
    control_text,
    damage_table,
    database_table,
    item_table,
    page_text,
    printable,
    relation_tables,
)


def inspect(
    directory: Annotated[Path, Parameter(name="DIR", help="The data directory. It is only read.")],
    /,
    *,
    database: Annotated[str | None, Parameter(help="Read only this database.")] = None,
    relation: Annotated[
        str | None, Parameter(help="Read only this table, index or sequence: NAME or SCHEMA.NAME.")
    ] = None,
    block: Annotated[int | None, Parameter(help="Show this block of the relation, counted from 0.")] = None,
    system: Annotated[bool, Parameter(help="List the system catalogs too. They are always read.")] = False,
    approximate: Annotated[bool, Parameter(help="Read a running or crashed cluster anyway.")] = False,
    jobs: Annotated[int | None, Parameter(help="Threads to use. Default: one per core, up to 8.")] = None,
    json: JsonFlag = False,
) -> None:
    """Read a stopped cluster of any block size, without a server.

    Shows its control data, its databases, and for each relation the blocks, live and dead rows, free space,
    all-visible and frozen share and checksum failures. Damage is listed, and makes the exit status 1.
    """
    if block is not None and relation is None:
        raise Refused("--block needs a relation", hint="Add --relation NAME.")
    with progress_display():
        cluster = storage.open_cluster(data_directory_behind(str(directory)), approximate=approximate)
        result: storage.PageReport | storage.Inspection
        if block is not None and relation is not None:
            found = cluster.find_relation(relation, database)
            result = storage.inspect_block(cluster, found, block)
        else:
            result = storage.inspect_cluster(cluster, database=database, relation=relation, jobs=jobs)
    if json:
        show_json(result)
    elif isinstance(result, storage.PageReport):
        _show_page(result)
    else:
        _show_inspection(result, is_one_relation=relation is not None, with_system=system)
    for warning in result.warnings:
        show_notice(f"warning: {printable(warning)}")
    problems, count = _problems(result)
    if problems:
        message, detail = problems[0]
        more = f" That is the first of {count:,} faults." if count > 1 else ""
        raise Corrupt(printable(message), detail=printable(detail + more), hint=cluster.damage_hint)


def _show_page(page: "storage.PageReport") -> None:
    show_text(page_text(page))
    if page.items:
        show_text("")
        show_table(item_table(page.items))


def _show_inspection(inspection: "storage.Inspection", *, is_one_relation: bool, with_system: bool) -> None:
    show_text(control_text(inspection) + "\n")
    databases = None if is_one_relation else database_table(inspection)
    relations = relation_tables(inspection, with_system=with_system or is_one_relation)
    show_tables(filter(None, [databases, *relations, damage_table(inspection)]))


def _problems(result: "storage.PageReport | storage.Inspection") -> tuple[list[tuple[str, str]], int]:
    """Return the listed problems as messages with details, and the number of all problems."""
    if isinstance(result, storage.PageReport):
        return ([(f"cannot read {result.damage.place}", result.damage.reason)] if result.damage else []), 1
    lost = [
        (f'cannot read the catalogs of database "{database.name}"', database.error)
        for database in result.databases
        if database.error
    ]
    blocks = [
        (f"cannot read {damage.place} ({relation.qualified_name})", damage.reason)
        for relation in result.relations
        for damage in relation.damage
    ]
    return lost + blocks, len(lost) + sum(relation.damaged_blocks for relation in result.relations)
