"""What only the new server can do. It works alone, in single-user mode, on one database after another."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pagelab.conf import settings_text
from pagelab.convert.block_units import BlockUnits
from pagelab.convert.configuration import Configuration
from pagelab.convert.family import Ledger
from pagelab.convert.results import described
from pagelab.convert.schema import Schema
from pagelab.convert.verify import verify_database
from pagelab.convert.widths import may_need_toast_table
from pagelab.errors import ServerFailed
from pagelab.geometry import Geometry
from pagelab.ownership import Ownership
from pagelab.postgres.single_user import SingleUser, identifier, literal, wal_room
from pagelab.progress import Progress, Step
from pagelab.storage import varlena
from pagelab.storage.names import encode_name
from pagelab.storage.relation import FIRST_USER_OID, Relation
from pagelab.units import KB

# Of the user's settings, those that an index's functions may not work without.
_KEPT_SETTINGS = re.compile(r"dynamic_library_path|shared_preload_libraries|max_stack_depth|\w+\..+")
_MOST_SETTING_KB = 2**31 - 1
_ALONE = {"max_wal_senders": 0, "shared_buffers": "32MB", "wal_level": "minimal"}
# Changes nothing, since only views have that option, but takes a lock strong enough to add a TOAST table.
# SET STORAGE would too, but it also changes the columns of indexes, which breaks some GiST classes.
_ADD_TOAST_TABLE = b"RESET (security_barrier)"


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

    def finish(self, schemas: list[Schema], ownership: Ownership) -> None:
        """Even with nothing to do, this shows that the server can open each database."""
        kept = {
            name: value
            for name, value in self.configuration.settings.items()
            if _KEPT_SETTINGS.fullmatch(name)
        }
        path = self.directory / "finishing.conf"  # Not arguments: a setting may hold a secret.
        ownership.write(path, os.fsencode(settings_text(kept)))
        memory = f"{min(self.work_mem_bytes // KB, _MOST_SETTING_KB)}kB"
        settings = _ALONE | wal_room(self.units.old) | {"config_file": path, "maintenance_work_mem": memory}
        for schema in schemas:
            self._finish_database(schema, settings, with_shared=schema is schemas[0])
        path.unlink()

    def _finish_database(self, schema: Schema, settings: Mapping[str, object], *, with_shared: bool) -> None:
        name = schema.database.name
        task = f'open database "{name}"'
        self.progress(Step(f'Finishing database "{name}"'))
        try:
            with SingleUser(self.bindir, self.directory, name, settings) as server:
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
        """A shared one in every database, since each has its own record of whether it is ready."""
        for relation in schema.relations.values():
            if relation.path and self.ledger.sizes[relation.path].is_rebuilt:
                yield relation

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
            if may_need_toast_table(family, self.geometry):
                yield b"ALTER TABLE ONLY %s %s" % (_sql_name(family.table, schema), _ADD_TOAST_TABLE)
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
