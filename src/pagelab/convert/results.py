"""The results of a check or a conversion, and the blockers and warnings in them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pagelab.debian import DebianCluster
from pagelab.errors import Refused
from pagelab.storage import Relation

_MOST_BLOCKERS_SHOWN = 50


@dataclass(frozen=True)
class Finding:
    """A blocker or a warning. `kind` is for scripts; `reason` names the object and what is the matter."""

    kind: str
    reason: str
    detail: str = ""
    hint: str = ""
    database: str | None = None
    schema: str | None = None
    relation: str | None = None

    def __str__(self) -> str:
        return str(Refused(self.reason, detail=self.detail, hint=self.hint))


def described(relation: Relation) -> str:
    schema = "" if relation.schema == "public" else f'"{relation.schema}".'
    place = f' in database "{relation.database.name}"' if relation.database else ""
    return f'{relation.kind} {schema}"{relation.name}"{place}'


def finding_on(relation: Relation, kind: str, predicate: str, detail: str = "", hint: str = "") -> Finding:
    database = relation.database.name if relation.database else None
    reason = f"{described(relation)} {predicate}"
    return Finding(kind, reason, detail, hint, database, relation.schema, relation.name)


def sentence(text: str) -> str:
    """Turn one of the server's messages into a sentence."""
    return text[:1].upper() + text[1:].removesuffix(".") + "."


def split_accepted(findings: list[Finding], accepted: Collection[str]) -> tuple[list[Finding], list[Finding]]:
    """Return the blockers among the findings, and as warnings those whose kind the user has accepted."""
    warnings = [replace(finding, hint="") for finding in findings if finding.kind in accepted]
    return [finding for finding in findings if finding.kind not in accepted], warnings


def in_order(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Sort findings and drop repeats, since threads report them in any order and some are found twice."""
    return tuple(sorted(set(findings), key=lambda one: (one.database or "", one.kind, one.reason)))


class Blocked(Refused):
    """The cluster cannot be converted as it is. There is no new cluster."""

    def __init__(self, blockers: Iterable[Finding]) -> None:
        self.blockers = first, *others = in_order(blockers)
        if not others:
            super().__init__(first.reason, detail=first.detail, hint=f"{first.hint} Nothing was changed.")
            return
        shown = [str(one) for one in self.blockers[:_MOST_BLOCKERS_SHOWN]]
        rest = "--check --json lists them all. " if len(shown) < len(self.blockers) else ""
        message = "\n\n".join([f"{len(self.blockers):,} things block the conversion", *shown])
        super().__init__(f"{message}\n\n{rest}Nothing was changed.")


@dataclass(frozen=True)
class RelationSize:
    """The size of a relation's main fork, before and after. A rebuilt index is taken to keep its size."""

    database: str | None
    schema: str
    name: str
    kind: str
    access_method: str | None
    is_system: bool
    old_bytes: int
    new_bytes: int
    rows: int = 0
    depth: int = 0  # The number of levels, if it is a B-tree.
    is_rebuilt: bool = False
    moved_values: int = 0  # The values that moved to the TOAST table so that their rows fit.
    inline_rows: int = 0  # The rows above the new TOAST threshold, which a new write would toast.
    inline_bytes: int = 0


@dataclass(frozen=True)
class Survey:
    """The sizes that the data would have at a block size, and what would not fit."""

    block_size: int
    old_block_size: int
    old_bytes: int
    new_bytes: int
    blockers: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    relations: tuple[RelationSize, ...]


@dataclass(frozen=True)
class Check(Survey):
    downtime_seconds: float
    left_behind: tuple[str, ...]


@dataclass(frozen=True)
class Conversion(Survey):
    old: Path
    new: Path
    version: str
    wal_block_size: int
    old_wal_block_size: int
    bindir: Path
    old_bindir: Path | None  # The user's own install, if that last ran the old cluster.
    build: str | None  # None for the user's own install.
    owner: str
    config_file: Path  # The old postgresql.conf that was read.
    has_checksums: bool
    is_verified: bool
    unverified: tuple[Finding, ...]  # What --verify could not check, or could check only in part.
    seconds: float
    left_behind: tuple[str, ...]
    debian_cluster: DebianCluster | None
