"""Opens a cluster for reading, and finds its databases and relations by name."""

import os
from collections.abc import Callable
from pathlib import Path

from pagelab.errors import Refused, did_you_mean
from pagelab.geometry import Geometry
from pagelab.pgdata.control import Control
from pagelab.progress import Progress, reporting_to
from pagelab.storage.catalog.relation_files import Catalog
from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.kernels.jit import announce_compilation
from pagelab.storage.relations.names import parse_sql_name
from pagelab.storage.relations.relation import Database, Relation

_MOST_CHOICES_SHOWN = 8


class Cluster:
    """A cluster opened by `open_cluster`. It holds no file open, and reads each database's catalogs once."""

    def __init__(self, directory: DataDirectory) -> None:
        self._directory = directory
        self._catalog = Catalog(directory)
        self._relations: dict[Database, dict[int, Relation]] = {}
        self.path: Path = directory.path
        self.control: Control = directory.control
        self.geometry: Geometry = directory.geometry
        self.is_exact: bool = directory.is_exact
        self.damage_hint: str = directory.damage_hint
        self.warnings: tuple[str, ...] = _warnings(directory)
        self.databases: tuple[Database, ...] = tuple(self._catalog.databases())

    def find_database(self, name: str) -> Database:
        for database in self.databases:
            if database.name == name:
                if not database.is_valid:
                    hint = "An earlier DROP DATABASE was interrupted. Run it again."
                    raise Refused(f'database "{name}" is half dropped, and cannot be read', hint=hint)
                return database
        names = [database.name for database in self.databases]
        hint = f"{did_you_mean(name, names)}The databases are {_short_list(names)}.{self._stale_catalog_hint}"
        raise Refused(f'there is no database "{name}" in "{self.path}"', hint=hint)

    def relations(self, database: Database) -> tuple[Relation, ...]:
        """Return a database's relations, shared catalogs included, sorted by schema and name."""
        return tuple(self._by_oid(database).values())

    def find_relation(self, name: str, database: str | None = None) -> Relation:
        """Return the relation with files that `name` means, in `database` or else in the whole cluster."""
        searched = [self.find_database(database)] if database is not None else self.databases
        everything = [rel for db in searched if db.is_valid for rel in self.relations(db)]
        matches = _matches(name, everything)
        where = "any database" if database is None else f'database "{database}"'
        if not matches:
            names = [rel.qualified_name if "." in name else rel.name for rel in everything if rel.path]
            hint = f"{did_you_mean(name, names)}`pagelab inspect` lists them.{self._stale_catalog_hint}"
            raise Refused(f'there is no relation "{name}" in {where}', hint=hint)
        if len(matches) > 1:
            raise _ambiguous(name, matches)
        if matches[0].path is None:
            partitions = "Name one of its partitions." if matches[0].kind.startswith("partitioned") else ""
            raise Refused(f'"{name}" is a {matches[0].kind}, which has no pages', hint=partitions)
        return matches[0]

    def indexes(self, table: Relation) -> tuple[Relation, ...]:
        neighbours = self._by_oid(table.database).values()
        return tuple(rel for rel in neighbours if rel.table_oid == table.oid and rel.kind == "index")

    def table_of(self, relation: Relation) -> Relation | None:
        """Return the table that an index or a TOAST table belongs to."""
        return self._by_oid(relation.database).get(relation.table_oid or 0)

    @property
    def _stale_catalog_hint(self) -> str:
        return "" if self.is_exact else " If it was created after the last checkpoint, it may not be on disk."

    def _by_oid(self, database: Database | None) -> dict[int, Relation]:
        # Every database lists the shared catalogs, so prefer one that has been read already.
        database = database or next(db for db in (*self._relations, *self.databases) if db.is_valid)
        if database not in self._relations:
            with self._directory.reading():
                self._relations[database] = {rel.oid: rel for rel in self._catalog.relations(database)}
        return self._relations[database]


def open_cluster(
    path: str | os.PathLike[str], *, approximate: bool = False, progress: Progress | None = None
) -> Cluster:
    """Open a cluster.

    Unless `approximate` is set, refuse one that is running or was not shut down cleanly.
    """
    with reporting_to(progress):
        directory = DataDirectory(Path(path), approximate=approximate)
        with announce_compilation(), directory.reading():
            return Cluster(directory)


def _warnings(directory: DataDirectory) -> tuple[str, ...]:
    warnings = []
    if directory.unrest:
        warnings.append(
            f"The figures are approximate: {directory.unrest.message}. "
            "Changes since its last checkpoint may be missing or counted in part."
        )
    if directory.prepared:
        warnings.append(
            f"Prepared transactions: {len(directory.prepared)}. The rows they inserted are pending, "
            "those they deleted are live, and VACUUM must keep what was deleted after they began."
        )
    return tuple(warnings)


def _matches(name: str, relations: list[Relation]) -> list[Relation]:
    """Find the relations that `name` means: as pagelab prints it, else as stored, else as SQL folds it."""
    parsed = parse_sql_name(name)
    readings: tuple[Callable[[Relation], bool], ...] = (
        lambda relation: relation.qualified_name == name,
        lambda relation: name in (relation.name, f"{relation.schema}.{relation.name}"),
        lambda relation: parsed in ((None, relation.name), (relation.schema, relation.name)),
    )
    for reading in readings:
        # Every database lists the shared catalogs.
        if found := {(relation.database, relation.oid): relation for relation in filter(reading, relations)}:
            # "columns" means the user's table, not information_schema's view.
            return [relation for relation in found.values() if not relation.is_system] or list(found.values())
    return []


def _ambiguous(name: str, matches: list[Relation]) -> Refused:
    databases = sorted({relation.database.name for relation in matches if relation.database})
    if len(databases) > 1:
        hint = f"Choose one with --database: {_short_list(databases)}."
        return Refused(f'several databases have a relation "{name}"', hint=hint)
    hint = f"Add the schema: {_short_list([relation.qualified_name for relation in matches])}."
    return Refused(f'several schemas have a relation "{name}"', hint=hint)


def _short_list(names: list[str]) -> str:
    rest = len(names) - _MOST_CHOICES_SHOWN
    return ", ".join(names[:_MOST_CHOICES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
