"""Gathers what `pagelab inspect` reports about a cluster."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pagelab.errors import Corrupt
from pagelab.pgdata.control import Control
from pagelab.progress import Progress, Step, report_progress, reporting_to
from pagelab.storage.catalog.cluster import Cluster
from pagelab.storage.catalog.rows import CatalogRows
from pagelab.storage.files.reader_threads import thread_count
from pagelab.storage.format.faults import Damage
from pagelab.storage.inspect.relation_counts import Tally, tally_relations
from pagelab.storage.relations.lost_rows import proves_loss, weak_sign_of_loss
from pagelab.storage.relations.relation import Database, Relation
from pagelab.storage.relations.value_sizes import count_unclaimed_values
from pagelab.storage.visibility.heap_scan import DEAD_ROWS, FREE_BYTES, LIVE_ROWS, PENDING_ROWS


@dataclass(frozen=True)
class RelationReport:
    """The figures of one relation. Those that do not apply are None, and damaged blocks are not counted."""

    database: str | None
    schema: str
    name: str
    qualified_name: str
    oid: int
    kind: str
    access_method: str | None
    persistence: str
    is_system: bool
    table: str | None
    tablespace: str
    file: str
    blocks: int
    size_bytes: int
    live_rows: int | None
    pending_rows: int | None
    dead_rows: int | None
    free_bytes: int | None
    all_visible_blocks: int | None
    all_frozen_blocks: int | None
    checksum_failures: int | None
    damaged_blocks: int
    damage: tuple[Damage, ...]


@dataclass(frozen=True)
class DatabaseReport:
    """The totals of a database, without the shared catalogs. They are None unless all of it was read."""

    name: str
    oid: int
    encoding: str
    relations: int | None = None
    size_bytes: int | None = None
    live_rows: int | None = None
    dead_rows: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class Inspection:
    path: str
    block_size: int
    is_exact: bool
    control: Control
    databases: tuple[DatabaseReport, ...]
    relations: tuple[RelationReport, ...]
    warnings: tuple[str, ...]


def inspect_cluster(
    cluster: Cluster,
    *,
    database: str | None = None,
    relation: str | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Inspection:
    """Read one relation, one database or everything. Damage does not stop it: the result lists it."""
    with reporting_to(progress):
        threads = thread_count(jobs)
        errors: dict[Database, str] = {}
        if relation is not None:
            chosen, fully_read = [cluster.find_relation(relation, database)], set()
            indexes = cluster.indexes(chosen[0]) if cluster.is_exact else ()
        else:
            named = cluster.databases if database is None else [cluster.find_database(database)]
            chosen = _stored_relations(cluster, [db for db in named if db.is_valid], errors)
            fully_read = {db for db in named if db.is_valid and db not in errors}
            indexes = ()
        with cluster._directory.reading():
            read = [*chosen, *indexes]
            tallies = tally_relations(cluster._directory, read, threads)
            loss_warnings = list(_weak_signs_of_loss(cluster, read, tallies))
        reports = _relation_reports(cluster, chosen, tallies[: len(chosen)])
        by_database = defaultdict(list)
        for report in reports:
            by_database[report.database].append(report)
        return Inspection(
            path=str(cluster.path),
            block_size=cluster.geometry.block_size,
            is_exact=cluster.is_exact,
            control=cluster.control,
            databases=tuple(
                _database_report(db, by_database[db.name])
                if db in fully_read
                else DatabaseReport(db.name, db.oid, db.encoding, error=errors.get(db))
                for db in cluster.databases
            ),
            relations=reports,
            warnings=(*cluster.warnings, *_warnings(cluster, chosen), *loss_warnings),
        )


def _stored_relations(
    cluster: Cluster, databases: Sequence[Database], errors: dict[Database, str]
) -> list[Relation]:
    unshared: list[Relation] = []
    shared: list[Relation] = []
    for done, database in enumerate(databases):
        report_progress(Step("Reading catalogs", done, len(databases)))
        try:
            stored = [relation for relation in cluster.relations(database) if relation.path]
        except Corrupt as error:
            errors[database] = f"{error.message}: {error.detail}"
            continue
        unshared += [relation for relation in stored if relation.database]
        shared = shared or [relation for relation in stored if not relation.database]
    return unshared + shared


def _relation_reports(
    cluster: Cluster, relations: Sequence[Relation], tallies: Sequence[Tally]
) -> tuple[RelationReport, ...]:
    def report(relation: Relation, tally: Tally) -> RelationReport:
        counts = tally.counts.tolist() if relation.is_heap else [None] * len(tally.counts)
        has_map = relation.is_heap and relation.kind != "sequence"
        table = cluster.table_of(relation)
        return RelationReport(
            database=relation.database.name if relation.database else None,
            schema=relation.schema,
            name=relation.name,
            qualified_name=relation.qualified_name,
            oid=relation.oid,
            kind=relation.kind,
            access_method=relation.access_method,
            persistence=relation.persistence,
            is_system=relation.is_system,
            table=table.qualified_name if table else None,
            tablespace=relation.tablespace,
            file=str(relation.path).removeprefix(os.path.join(cluster.path, "")),
            blocks=tally.blocks,
            size_bytes=tally.size_bytes,
            live_rows=counts[LIVE_ROWS],
            pending_rows=counts[PENDING_ROWS],
            dead_rows=counts[DEAD_ROWS],
            free_bytes=counts[FREE_BYTES],
            all_visible_blocks=tally.all_visible_blocks if has_map else None,
            all_frozen_blocks=tally.all_frozen_blocks if has_map else None,
            checksum_failures=tally.checksum_failures if cluster.control.checksum_version else None,
            damaged_blocks=tally.damaged_blocks,
            damage=tuple(tally.damage),
        )

    return tuple(map(report, relations, tallies))


def _database_report(database: Database, reports: Sequence[RelationReport]) -> DatabaseReport:
    return DatabaseReport(
        database.name,
        database.oid,
        database.encoding,
        relations=len(reports),
        size_bytes=sum(report.size_bytes for report in reports),
        live_rows=sum(report.live_rows or 0 for report in reports),
        dead_rows=sum(report.dead_rows or 0 for report in reports),
    )


def _warnings(cluster: Cluster, relations: Sequence[Relation]) -> list[str]:
    warnings = [
        f'Database "{database.name}" is half dropped and was not read. Run DROP DATABASE again.'
        for database in cluster.databases
        if not database.is_valid
    ]
    has_unlogged = any(relation.persistence == "unlogged" for relation in relations)
    if has_unlogged and not cluster.is_exact:
        warnings.append("Checkpoints do not write unlogged relations, and recovery empties them.")
    return warnings


def _weak_signs_of_loss(
    cluster: Cluster, relations: Sequence[Relation], tallies: Sequence[Tally]
) -> Iterator[str]:
    catalog_rows = functools.cache(functools.partial(CatalogRows, cluster))
    indexes: dict[Relation | None, list[tuple[Relation, Tally]]] = defaultdict(list)
    for relation, tally in zip(relations, tallies, strict=True):
        if relation.kind == "index":
            indexes[cluster.table_of(relation)].append((relation, tally))

    @functools.cache
    def toast_tables(database: Database) -> dict[int | None, Relation]:
        return {
            toast.table_oid: toast for toast in cluster.relations(database) if toast.kind == "toast table"
        }

    def count_unclaimed(table: Relation) -> int:
        toast_table = toast_tables(table.database).get(table.oid) if table.database else None
        if not toast_table or not cluster._directory.forks.find(str(toast_table.path)).blocks:
            return 0
        try:
            columns = catalog_rows(table.database).columns[table.oid]
            return count_unclaimed_values(cluster._directory, table, columns, toast_table)
        except Corrupt:
            return 0  # The damaged relation is in the report.

    for table, tally in zip(relations, tallies, strict=True):
        if not tally.line_pointers or tally.damage:
            continue
        signs = [
            counts.lost_rows.reason
            for _, counts in indexes[table]
            if counts.lost_rows and not proves_loss(counts.lost_rows)
        ]
        table_indexes = (index for index, _ in indexes[table])
        sign = weak_sign_of_loss(
            tally.line_pointers, table_indexes, functools.partial(count_unclaimed, table)
        )
        for reason in filter(None, [*signs, sign]):
            yield f"{table.qualified_name} may have lost rows. {reason}"
