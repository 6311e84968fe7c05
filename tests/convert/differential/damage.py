"""Lost pages and harmless oddities in a stopped cluster's files.

Both are chosen while the old server still runs. It says which pages hold live rows, and what else in the
cluster would betray their loss.
"""

import os
from dataclasses import dataclass
from enum import Enum

from judging import one

from differential.model import Piece, Write, contents

_CATALOGS = ["pg_class", "pg_class", "pg_attribute", "pg_type", "pg_proc", "pg_index", "pg_depend"]
_CATALOGS += ["pg_constraint", "pg_namespace", "pg_description", "pg_authid"]
_TOAST_TABLE = "select reltoastrelid::regclass::text from pg_class where oid = 'attachments'::regclass"


class Evidence(Enum):
    STRONG = "the cluster holds proof of it"
    WEAK = "only relpages or a GIN index suggests it"  # A crash can leave stale entries in GIN.
    NONE = "nothing shows it"
    REDUNDANT = "the table still has every row"


@dataclass(frozen=True)
class Loss:
    names: tuple  # A blocker may name any of these. The first has lost the pages.
    path: str
    manner: str
    block: int
    evidence: Evidence
    indexes: str  # The access methods of the indexes that point at the lost rows.

    def __str__(self):
        place = "" if self.manner == "removed" else f" at block {self.block}"
        indexes = f" (indexes: {self.indexes})" * bool(self.indexes)
        return f"{self.names[0]} was {self.manner}{place}, and {self.evidence.value}{indexes}"

    def inflict(self, directory, block_size):
        path = directory / self.path
        if self.manner == "removed":
            path.unlink()
        elif self.manner == "truncated":
            os.truncate(path, self.block * block_size)
        else:
            with path.open("r+b") as file:
                file.seek(self.block * block_size)
                file.write(bytes(block_size))


@dataclass(frozen=True)
class Oddity:
    name: str
    path: str
    manner: str

    def __str__(self):
        return f"{self.name} has {self.manner}"

    def inflict(self, directory, block_size):
        if self.manner == "no maps":
            for fork in ("_fsm", "_vm"):
                (directory / (self.path + fork)).unlink(missing_ok=True)
            return
        with (directory / self.path).open("ab") as file:
            file.write(bytes(3 * block_size if self.manner == "zero pages" else block_size // 2))


def victims(rng, block_size):
    """Return tables to damage. What can betray a loss in `ledger` varies from much to nothing."""
    rows = block_size // 10
    index = rng.choice([None, None, None, "btree", "btree", "btree", "hash", "gin", "gist"])
    history = [
        "create table ledger (id int not null, v text)",
        *([f"create index on ledger using {index} (id)"] if index else []),
        f"insert into ledger select n, md5(n::text) from generate_series(1, {rows}) n",
        *rng.choice([[], ["analyze ledger"], ["vacuum ledger"]]),
        "create table attachments (id int primary key, body text)",
        f"insert into attachments select n, noise({block_size}, n) from generate_series(1, 6) n",
    ]
    steps = [contents("ledger"), contents("attachments"), Write("insert into ledger values (0)")]
    return Piece("ledger", history, [*steps, contents("ledger")])


def choose_loss(rng, connection):
    kind = rng.choices(["table", "toast", "large objects", "catalog", "index"], [8, 2, 2, 4, 1])[0]
    relation = {
        "table": "ledger",
        "toast": one(connection, _TOAST_TABLE),
        "large objects": "pg_largeobject",
        "catalog": rng.choice(_CATALOGS),
        "index": "attachments_pkey",
    }[kind]
    names = (relation.removeprefix("pg_toast."), *["attachments"] * (kind in ("toast", "index")))
    manner = rng.choices(["truncated", "zeroed", "removed"], [3, 3, 1])[0]
    path = one(connection, "select pg_relation_filepath(%s)", relation)
    if kind == "index":
        return Loss(names, path, manner, rng.randint(0, 1), Evidence.REDUNDANT, "")
    blocks = one(connection, f"select array_agg(distinct (ctid::text::point)[0]::int) from {relation}")
    block = rng.choice([min(blocks), max(blocks), rng.choice(sorted(blocks))])
    indexes = one(
        connection,
        """select coalesce(string_agg(distinct amname, ', '), '') from pg_index
           join pg_class c on c.oid = indexrelid join pg_am a on a.oid = relam
           where indrelid = %s::regclass""",
        relation,
    )
    return Loss(names, path, manner, block, _evidence(connection, relation, manner, block, indexes), indexes)


def choose_oddity(rng, connection):
    heaps = ["ledger", "attachments", one(connection, _TOAST_TABLE), "pg_largeobject", rng.choice(_CATALOGS)]
    relation = rng.choice([*heaps, "attachments_pkey"])
    path = one(connection, "select pg_relation_filepath(%s)", relation)
    return Oddity(
        relation, path, rng.choices(["zero pages", "a partial last block", "no maps"], [2, 2, 1])[0]
    )


def _evidence(connection, relation, manner, block, indexes):
    lost = "blkno >= %s" if manner == "truncated" else "blkno = %s"
    marked = f"select bool_or(all_visible) from pg_visibility_map(%s) where {lost}"
    if indexes not in ("", "gin") or manner == "removed" or one(connection, marked, relation, block):
        return Evidence.STRONG
    relpages = one(connection, "select relpages from pg_class where oid = %s::regclass", relation)
    return Evidence.WEAK if indexes or (manner == "truncated" and relpages > block) else Evidence.NONE
