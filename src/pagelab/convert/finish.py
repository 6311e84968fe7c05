"""What only the new server can do. It works alone, in single-user mode, on one database after another."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pagelab.convert.block_units import BlockUnits
from pagelab.convert.configuration import Configuration
from pagelab.convert.family import Ledger
from pagelab.convert.results import described
from pagelab.convert.schema import Schema
from pagelab.convert.verify import verify_database
from pagelab.convert.widths import may_need_toast_table
from pagelab.errors import ServerFailed
from pagelab.geometry import Geometry
from pagelab.postgres.single_user import SingleUser, identifier, literal
from pagelab.progress import Progress, Step
from pagelab.storage import varlena
from pagelab.storage.names import encode_name
from pagelab.storage.relation import FIRST_USER_OID, Relation
from pagelab.units import KB

_STORAGES = {"e": b"EXTERNAL", "m": b"MAIN", "x": b"EXTENDED"}
# Of the user's settings, those that an index's functions may not work without.
_KEPT_SETTINGS = re.compile(r"dynamic_library_path|shared_preload_libraries|max_stack_depth|\w+\..+")
_ALONE = {
    "config_file": os.devnull,
    "max_wal_senders": 0,
    "shared_buffers": "32MB",
    "wal_level": "minimal",
}


@dataclass(frozen=True)
class Finisher:
    bindir: Path
    directory: Path
    old_geometry: Geometry
    geometry: Geometry
    units: BlockUnits
    configuration: Configuration
    ledger: Ledger
    work_mem_bytes: int
    verifies: bool
    progress: Progress

    def finish(self, schema: Schema, *, with_shared: bool) -> None:
        """Even with nothing to do, this shows that the server can open the database."""
        settings = {
            name: value
            for name, value in self.configuration.settings.items()
            if _KEPT_SETTINGS.fullmatch(name)
        }
        memory = {"maintenance_work_mem": f"{min(self.work_mem_bytes // KB, 2**31 - 1)}kB"}
        name = schema.database.name
        task = f'open database "{name}"'
        self.progress(Step(f'Finishing database "{name}"'))
        try:
            with SingleUser(self.bindir, self.directory, name, settings | _ALONE | memory) as server:
                task = f'adjust the catalogs of database "{name}"'
                for statement in [*self._stored_settings(schema, with_shared), *self._table_changes(schema)]:
                    server.run(statement)
                if search_path := self._search_path(schema):
                    server.run(
                        b"SELECT pg_catalog.set_config('search_path', %s, false)" % literal(search_path)
                    )
                for index in self._rebuilds(schema):
                    task = f"rebuild {described(index)}"
                    self.progress(Step(f"Rebuilding {described(index)}"))
                    server.run(b"REINDEX INDEX " + _sql_name(index, schema))
                task = f'check and close database "{name}"'
                if self.verifies:
                    verify_database(server, schema, self.progress)
        except ServerFailed as error:
            hint = "There is no new cluster, and the old one is as it was."
            raise ServerFailed(f"the new server could not {task}", detail=error.detail, hint=hint) from None

    def _rebuilds(self, schema: Schema) -> Iterator[Relation]:
        for family in schema.families:
            yield from (one for one in family.relations() if self.ledger.sizes[one.path].is_rebuilt)

    def _stored_settings(self, schema: Schema, with_shared: bool) -> Iterator[bytes]:
        """Those of ALTER ROLE, ALTER DATABASE and a function's SET clause."""
        rows = schema.rows
        for oid, stored in rows.select("pg_proc", "oid", "proconfig", least_oid=FIRST_USER_OID):
            yield from self._updates(b"pg_proc SET proconfig", stored, b"oid = %d" % oid)
        for *key, stored in (
            rows.select("pg_db_role_setting", "setdatabase", "setrole", "setconfig") if with_shared else ()
        ):
            yield from self._updates(
                b"pg_db_role_setting SET setconfig", stored, b"setdatabase = %d AND setrole = %d" % tuple(key)
            )

    def _updates(self, column: bytes, stored: bytes | None, condition: bytes) -> Iterator[bytes]:
        for position, setting in enumerate(varlena.text_array(stored) if stored else (), 1):
            name, _, value = os.fsdecode(setting).partition("=")
            if (changed := self.units.translated(name, value)) != value:
                text = literal(f"{name}={changed}".encode())
                yield b"UPDATE pg_catalog.%s[%d] = %s WHERE %s" % (column, position, text, condition)

    def _table_changes(self, schema: Schema) -> Iterator[bytes]:
        for family in schema.families if self.geometry.block_size < self.old_geometry.block_size else ():
            # This changes nothing, but under a lock strong enough for the server to add a TOAST table.
            if column := may_need_toast_table(family, self.geometry):
                change = b"ALTER %s SET STORAGE %s" % (identifier(column.name), _STORAGES[column.storage])
                yield b"ALTER TABLE ONLY %s %s" % (_sql_name(family.table, schema), change)
            if family.table.number_option("toast_tuple_target", 0) > self.geometry.max_row_bytes:
                yield b"ALTER TABLE ONLY %s RESET (toast_tuple_target)" % _sql_name(family.table, schema)

    def _search_path(self, schema: Schema) -> bytes:
        """Before 17, an index's functions run with the session's."""
        path = os.fsencode(self.configuration.settings.get("search_path", ""))
        for database, role, stored in schema.rows.select(
            "pg_db_role_setting", "setdatabase", "setrole", "setconfig"
        ):
            for setting in varlena.text_array(stored) if (database, role) == (schema.database.oid, 0) else ():
                path = setting.partition(b"=")[2] if setting.startswith(b"search_path=") else path
        return path


def _sql_name(relation: Relation, schema: Schema) -> bytes:
    return b".".join(
        identifier(encode_name(part, schema.database.encoding)) for part in (relation.schema, relation.name)
    )
