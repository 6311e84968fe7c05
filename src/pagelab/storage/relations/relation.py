"""Databases and relations, as the catalogs describe them."""

from dataclasses import dataclass

from pagelab.base.units import setting_number
from pagelab.storage.relations.names import quoted

FIRST_UNPINNED_OID = 12000  # System catalogs have lower OIDs, and information_schema has higher ones.
FIRST_USER_OID = 16384


@dataclass(frozen=True)
class Database:
    oid: int
    name: str
    encoding: str
    tablespace_oid: int
    is_valid: bool  # False once a DROP DATABASE has been interrupted.


@dataclass(frozen=True)
class Relation:
    oid: int
    database: Database | None  # None for the catalogs that all databases share.
    schema: str
    name: str
    kind: str
    persistence: str
    access_method: str | None
    tablespace: str
    path: str | None  # The first segment of the main fork. None for kinds without files.
    recorded_blocks: int  # relpages, as of the last VACUUM or ANALYZE.
    is_heap: bool
    is_system: bool
    table_oid: int | None  # The table that an index or a TOAST table belongs to.
    is_ready: bool  # False for an index that neither writes nor VACUUM maintain.
    options: tuple[tuple[str, str], ...]
    has_every_row: bool  # True for a valid B-tree that is not partial.

    @property
    def qualified_name(self) -> str:
        return f"{quoted(self.schema)}.{quoted(self.name)}"

    def switch_option(self, name: str, default: bool) -> bool:
        """Read a Boolean storage parameter. It is stored as typed, so "t", "ye" and "on" all mean true."""
        typed = dict(self.options).get(name)
        return default if typed is None else typed.lower().startswith(("t", "y", "on", "1"))

    def number_option(self, name: str, default: int) -> int:
        number = setting_number(dict(self.options).get(name, ""))
        return default if number is None else number
