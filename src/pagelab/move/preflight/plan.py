"""What a move will do: the new server, the tables' replica identities, and the changes to the source."""

import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path

from pagelab import convert
from pagelab.base.units import GB, MB, exact_size, parse_block_size
from pagelab.build import Spec, find_bindir, parse_spec
from pagelab.debian import check_registration
from pagelab.errors import Refused
from pagelab.geometry import WAL_BLOCK_SIZES
from pagelab.move.preflight.request import Request
from pagelab.move.preflight.row_identity import RowIdentity, row_identities
from pagelab.move.preflight.source import Source
from pagelab.move.replication.triggers import unusual_triggers
from pagelab.move.state import NAME
from pagelab.pgdata.majors import major_version
from pagelab.registry.clusters import format_pairs

WAL_LIMIT = "max_slot_wal_keep_size"

_DEFAULT_MAX_WAL_BYTES = 16 * GB


@dataclass
class Plan:
    request: Request
    source: Source

    def __post_init__(self) -> None:
        if self.major < self.source.major:
            hint = f"Give --pg {self.source.major} or later."
            raise Refused(
                f"the source runs PostgreSQL {self.source.major}, and cannot be downgraded", hint=hint
            )

    @property
    def major(self) -> int:
        return self.request.pg or self.source.major

    @functools.cached_property
    def identities(self) -> dict[str, list[RowIdentity]]:
        newest = major_version(self.major)
        return {one.database: row_identities(one, newest) for one in self.source.side.sessions()}

    @functools.cached_property
    def max_wal_bytes(self) -> int:
        if self.request.max_wal_bytes:
            return self.request.max_wal_bytes // MB * MB
        if (own_megabytes := self.source.number(WAL_LIMIT)) >= 0:
            return own_megabytes * MB
        free = self.source.free_wal_bytes()
        return _DEFAULT_MAX_WAL_BYTES if free is None else min(_DEFAULT_MAX_WAL_BYTES, free // 2 // MB * MB)

    @property
    def changes_wal_limit(self) -> bool:
        return self.max_wal_bytes != self.source.number(WAL_LIMIT) * MB

    @property
    def spec_at_old_size(self) -> Spec:
        """Return the new major version, with the user's build options, at the source's sizes."""
        own = self.request.conversion.get("spec", "")
        return parse_spec(f"pg={self.major}", own, *format_pairs(self.source.format))

    @property
    def new_spec(self) -> Spec:
        options = self.request.conversion
        if bindir := options.get("bindir"):
            return Spec(bindir=os.path.abspath(bindir))
        if (own := parse_spec(options.get("spec", ""))).bindir or own.stock:
            return own
        spec = parse_spec(f"pg={self.major}", *format_pairs(self.source.format), options.get("spec", ""))
        if size := options.get("block_size"):
            spec = replace(spec, block_size=parse_block_size(size))
        if size := options.get("wal_block_size"):
            spec = replace(spec, wal_block_size=parse_block_size(size, WAL_BLOCK_SIZES))
        return spec

    @property
    def conversion(self) -> convert.Options:
        """Return the options for converting the copy, whose tablespaces lie elsewhere than the source's."""
        names = {Path(directory): name for name, directory in self.source.tablespaces.items()}
        given = self.request.conversion.get("tablespaces", {})
        return self.request.conversion | {
            "tablespaces": {names.get(Path(old), old): new for old, new in given.items()}
        }

    def check_debian_cluster(self) -> None:
        if (name := self.request.debian_cluster) is not None:
            bindir = find_bindir(self.new_spec.bindir) if self.new_spec.bindir else None
            check_registration(self.major, name, self.request.new, bindir)

    def changes(self) -> list[str]:
        """Describe all that the move creates or changes on the source."""
        databases = ", ".join(f'"{name}"' for name in self.source.databases)
        changes = [
            f"in each of the databases {databases}: a replication slot, a schema and a publication named "
            f"{NAME}, and three event triggers that hold off changes to the schema"
        ]
        changes += [
            f'REPLICA IDENTITY {one.change} for table {one.table} in database "{database}"'
            for database, identities in self.identities.items()
            for one in identities
            if one.change
        ]
        changes += [
            f'after the switch, trigger {one.name} on {one.table} in database "{session.database}" '
            "is silenced"
            for session in self.source.side.sessions()
            for one in unusual_triggers(session)
            if one.mode != "D"
        ]
        if self.changes_wal_limit:
            limit = exact_size(self.max_wal_bytes)
            changes.append(f"{WAL_LIMIT} = {limit}, so that a forgotten move cannot fill the disk")
        return changes
