"""Asks a cluster for the names and sizes of its relations, which the WAL knows only by file number."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from pagelab.errors import Refused
from pagelab.server import LiveServer, is_conninfo
from pagelab.storage import open_cluster

_RELATIONS = """
SELECT CASE WHEN c.relisshared THEN 0 ELSE d.oid END, pg_relation_filenode(c.oid), c.relpages,
    format('%I.%I', n.nspname, c.relname), o.oid::regclass::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    LEFT JOIN pg_class o ON o.reltoastrelid = c.oid
    JOIN pg_database d ON d.datname = current_database()
WHERE pg_relation_filenode(c.oid) IS NOT NULL
"""


@dataclass
class Names:
    """The keys of `relations` and `blocks` are those of the WAL's block references."""

    system_identifier: int | None = None
    block_size: int | None = None
    databases: dict[int, str] = field(default_factory=dict)
    relations: dict[int, str] = field(default_factory=dict)
    blocks: dict[int, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add(
        self, database_oid: int, file_number: int, blocks: int, name: str, toast_owner: str | None
    ) -> None:
        key = database_oid << 32 | file_number
        key -= (key >> 63) << 64  # The kernels keep it in a signed integer.
        self.relations[key] = f"{name} (TOAST of {toast_owner})" if toast_owner else name
        self.blocks[key] = blocks


def read_names(cluster: str | os.PathLike[str]) -> Names:
    return _from_server(str(cluster)) if is_conninfo(cluster) else _from_directory(Path(cluster))


def _from_directory(directory: Path) -> Names:
    cluster = open_cluster(directory, approximate=True)
    names = Names(cluster.control.system_identifier, cluster.geometry.block_size)
    for database in (each for each in cluster.databases if each.is_valid):
        names.databases[database.oid] = database.name
        for relation in cluster.relations(database):
            if relation.path:
                owner = cluster.table_of(relation) if relation.kind == "toast table" else None
                names.add(
                    database.oid if relation.database else 0,
                    int(os.path.basename(relation.path)),
                    relation.recorded_blocks,
                    relation.qualified_name,
                    owner.qualified_name if owner else None,
                )
    return names


def _from_server(conninfo: str) -> Names:
    with LiveServer(conninfo) as server:
        identity = server.rows_if_allowed("SELECT system_identifier FROM pg_control_system()")
        block_size = int(server.rows("SHOW block_size")[0][0])
        names = Names(identity[0][0] % (1 << 64) if identity else None, block_size)
        names.databases = server.databases()
    for database in names.databases.values():
        try:
            with LiveServer(conninfo, database) as server:
                for row in server.rows(_RELATIONS):
                    names.add(*row)
        except Refused as error:
            names.warnings.append(
                f'The relations of database "{database}" have no names here: {error.detail}'
            )
    return names
