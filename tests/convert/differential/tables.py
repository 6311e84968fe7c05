"""A random table with random indexes, its past, and the questions and writes that it gets afterwards."""

from dataclasses import dataclass

from differential.indexes import FIRST_ROW, random_index
from differential.model import Fault, Piece, Question, Write, contents
from differential.unfinished import HOLD_SNAPSHOT, cancelled, hold_lock

# The weights of what can become of an index. Only a plain table's indexes are built concurrently.
_FATES = {"finished": 14, "ready": 3, "not ready": 1, "half dropped": 1, "half reindexed": 1}
_VALID_FATES = ("finished", "half reindexed")
_FIRST_NEW_ROW = 2000


@dataclass(frozen=True)
class _Table:
    name: str
    indexes: list
    longest_note: int

    def insert(self, first, last, copied_index=None):
        """With `copied_index`, the rows repeat the first row's key in that index."""
        note = f"case when n % 50 = 7 then noise({self.longest_note}, n) else repeat('x', n % 60) end"
        columns, values = ["id", "note"], ["n", note]
        for index in self.indexes:
            columns += index.column_types()
            values += index.values(FIRST_ROW if index is copied_index else "n")
        source = f"select {', '.join(values)} from generate_series({first}, {last}) n"
        return f"insert into {self.name} ({', '.join(columns)}) {source}"

    def random_change(self, rng, rows):
        low = rng.randint(FIRST_ROW + 1, rows)
        some = f"id between {low} and {low + rng.randrange(30)}"
        index = rng.choice(self.indexes)
        moved = index.values("(id + 5000)")[0]
        return rng.choice(
            [
                f"update {self.name} set note = note || 'y' where {some}",
                f"update {self.name} set {index.column} = {moved} where {some}",
                f"delete from {self.name} where {some}",
            ]
        )


def random_table(rng, name, settings, block_size, *, may_be_unlogged):
    layout = rng.choices(["plain", "partitioned", "unlogged"], [6, 2, may_be_unlogged])[0]
    indexes = [
        random_index(rng, f"{name}_index{number}", name, settings, may_constrain=layout != "partitioned")
        for number in range(rng.randint(2, 5))
    ]
    fates = {index: _random_fate(rng, index, layout) for index in indexes}
    table, rows = _Table(name, indexes, rng.choice([50, 1500, 6000, 20000])), rng.randint(150, 500)
    piece = Piece(name, traits={layout}.union(*(index.traits for index in indexes)))
    piece.traits |= {
        f"{fate} {index.constraint or 'index'}" for index, fate in fates.items() if fate != "finished"
    }
    piece.history = [*_creation(rng, table, layout, block_size), *_past(rng, table, rows, fates)]
    piece.steps = list(_steps(rng, table, rows, fates))
    return piece


def index_states(table):
    columns = "indexrelid::regclass::text, indisvalid, indisready, indislive"
    query = f"select {columns} from pg_index where indrelid = '{table}'::regclass"
    return Question(query, fault=Fault.LOST_ENFORCEMENT)


def _random_fate(rng, index, layout):
    if layout == "partitioned" or index.constraint == "exclusion":
        return "finished"
    if index.constraint == "unique" and rng.random() < 0.3:
        return "ready"
    return rng.choices(list(_FATES), list(_FATES.values()))[0]


def _creation(rng, table, layout, block_size):
    columns = [f"id int {rng.choice(['primary key', 'not null'])}", "spare int default 1", "note text"]
    columns += [f"{name} {kind}" for index in table.indexes for name, kind in index.column_types().items()]
    options = f"fillfactor = {rng.choice([100, 100, 70, 30])}"
    if rng.random() < 0.3:
        options += f", toast_tuple_target = {rng.choice([128, block_size // 3, block_size - 32])}"
    start = f"create{' unlogged' * (layout == 'unlogged')} table {table.name} ({', '.join(columns)})"
    if layout != "partitioned":
        yield f"{start} with ({options})"
        return
    by_hash = [f"for values with (modulus 2, remainder {remainder})" for remainder in (0, 1)]
    strategy, bounds = rng.choice([("hash", by_hash), ("range", ["for values from (0) to (90)", "default"])])
    yield f"{start} partition by {strategy} (id)"
    for number, bound in enumerate(bounds):
        yield f"create table {table.name}_part{number} partition of {table.name} {bound} with ({options})"


def _past(rng, table, rows, fates):
    finished = [index for index, fate in fates.items() if fate not in ("ready", "not ready")]
    early = [index for index in finished if rng.random() < 0.4]
    yield from (index.definition() for index in early)
    yield table.insert(FIRST_ROW, rows)
    yield from _churn(rng, table, rows)
    yield from (index.definition() for index in finished if index not in early)
    if rng.random() < 0.3:
        yield f"alter table {table.name} drop column spare"
    if rng.random() < 0.3:
        yield f"alter table {table.name} add column late text default 'added later'"
    for index, fate in fates.items():
        building, writer = index.definition(concurrently=True), hold_lock(table.name, "row exclusive")
        reader = hold_lock(table.name, "access share")
        if fate in ("ready", "not ready"):
            yield cancelled(building, HOLD_SNAPSHOT if fate == "ready" else writer)
        elif fate == "half dropped":
            yield cancelled(f"drop index concurrently {index.name}", reader)
        elif fate == "half reindexed":
            yield cancelled(f"reindex index concurrently {index.name}", rng.choice([HOLD_SNAPSHOT, reader]))
    yield from _churn(rng, table, rows)


def _churn(rng, table, rows):
    for _ in range(rng.randint(0, 5)):
        yield f"begin; {table.random_change(rng, rows)}; {rng.choice(['commit', 'commit', 'rollback'])}"
    if rng.random() < 0.6:
        command = rng.choice(["vacuum", "vacuum (freeze, analyze)", "vacuum (index_cleanup off)", "analyze"])
        yield f"{command} {table.name}"


def _steps(rng, table, rows, fates):
    valid = [index for index, fate in fates.items() if fate in _VALID_FATES]
    probes = [FIRST_ROW, rows, rng.randint(2, rows)]
    yield contents(table.name)
    yield from (index.question(number) for index in valid for number in probes)
    for thousands, index in enumerate(table.indexes, 10):
        if index.constraint:
            # Every predicate holds for this id, as it does for the first row.
            row = thousands * 1000 + FIRST_ROW
            yield Write(table.insert(row, row, index), is_refused=fates[index] != "not ready")
    yield Write(table.insert(_FIRST_NEW_ROW, _FIRST_NEW_ROW + 60))
    yield from (Write(table.random_change(rng, rows)) for _ in range(3))
    yield Write(f"vacuum {table.name}")
    yield contents(table.name)
    yield from (index.question(number) for index in valid for number in (FIRST_ROW, _FIRST_NEW_ROW + 7))
    yield index_states(table.name)
    for index in table.indexes:
        if index not in valid:
            holds_duplicate = bool(index.constraint) and fates[index] == "not ready"
            yield Write(f"reindex index {index.name}", is_refused=holds_duplicate)
            yield from [] if holds_duplicate else [index.question(FIRST_ROW)]
