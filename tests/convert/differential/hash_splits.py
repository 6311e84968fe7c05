"""A hash index whose server crashed in the middle of a bucket split.

The server makes the split, and is stopped before it has written any page. Its WAL is then cut at a record of
the split, so recovery ends in the state that a power failure at that moment would have left.
"""

import re
from typing import NamedTuple

from judging import one

from differential.clusters import OWNER, SUPERUSER
from differential.model import Piece, Question, Write
from pagelab.base.accounts import server_account
from pagelab.base.processes import run_program

NO_PAGE_WRITES = {"bgwriter_lru_maxpages": 0}
_OLD_BUCKET, _NEW_BUCKET = 1, 9
_BEING_POPULATED, _BEING_SPLIT, _NEEDS_CLEANUP = 0x10, 0x20, 0x40
_SPLIT_FLAGS = _BEING_POPULATED | _BEING_SPLIT | _NEEDS_CLEANUP

# So many rows have this key that the split has several pages to move.
COMMON_KEY = f"(select min(n) from generate_series(1, 9999) n where hashint4(n) & 255 = {_NEW_BUCKET})"


class Stage(NamedTuple):
    """The WAL ends after this many records of one kind, just before the next of them."""

    record: str
    kept: int
    flags: tuple  # Those of the old bucket and of the new one.
    has_copies: bool = True


STAGES = {
    "split begun": Stage("SPLIT_PAGE", 0, (_BEING_SPLIT, _BEING_POPULATED), has_copies=False),
    "split half copied": Stage("SPLIT_PAGE", 1, (_BEING_SPLIT, _BEING_POPULATED)),
    "split copied": Stage("SPLIT_COMPLETE", 0, (_BEING_SPLIT, _BEING_POPULATED)),
    "split awaiting clean-up": Stage("DELETE", 0, (_NEEDS_CLEANUP, 0)),
    "split half cleaned": Stage("DELETE", 1, (_NEEDS_CLEANUP, 0)),
}


class Split(NamedTuple):
    """The place of a split in the WAL."""

    segment: str
    start: str
    end: str

    def cut(self, bindir, directory, stage):
        wal = directory / "pg_wal"
        command = [bindir / "pg_waldump", "-p", wal, "-r", "Hash", "-s", self.start, "-e", self.end]
        pattern = rf"lsn: \w+/(\w+), prev \S+ desc: {STAGES[stage].record}\b"
        positions = re.findall(pattern, run_program(command, server_account()))
        size = (wal / self.segment).stat().st_size
        with (wal / self.segment).open("r+b") as file:
            file.write(bytes(size - file.seek(int(positions[STAGES[stage].kept], 16) % size)))


def split_a_bucket(connection, table):
    """Make a table of (id, k) and the index TABLE_k, and split a bucket. The caller must then crash."""
    connection.execute("create extension if not exists pageinspect")
    connection.execute(f"create table {table} (id int, k int) with (autovacuum_enabled = off)")
    connection.execute(f"analyze {table}; create index {table}_k on {table} using hash (k)")
    ffactor = one(connection, f"select ffactor from hash_metapage_info(get_raw_page('{table}_k', 0))")
    connection.execute(
        f"""insert into {table} select n, case when n % 5 < 2 then {COMMON_KEY} else 10000 + n end
            from generate_series(1, {_NEW_BUCKET * ffactor}) n"""
    )
    connection.execute("select pg_switch_wal()")
    connection.execute("checkpoint")
    start = one(connection, "select pg_current_wal_insert_lsn()::text")
    connection.execute(f"insert into {table} values (0, 0)")
    end = one(connection, "select pg_current_wal_flush_lsn()::text")
    return Split(one(connection, "select pg_walfile_name(%s)", start), start, end)


def changes_during_split(table):
    """Return statements that add to the new bucket, and delete and kill entries, without ending the split."""
    return [
        f"insert into {table} select -n, {COMMON_KEY} from generate_series(1, 9) n",
        f"delete from {table} where id % 7 = 0",
        "begin; set local enable_seqscan = off; set local enable_bitmapscan = off;"
        f" select count(id) from {table} where k = {COMMON_KEY}; commit",
    ]


def require_stage(connection, table, stage):
    pages = f"""
        select block, (hash_page_stats(page)).*, hash_page_type(page) as kind, page
        from generate_series(1, pg_relation_size('{table}_k') / current_setting('block_size')::int - 1) block,
            get_raw_page('{table}_k', block) page
        where hash_page_type(page) in ('bucket', 'overflow')"""
    flags = f"""select array_agg(hasho_flag & {_SPLIT_FLAGS} order by hasho_bucket) from ({pages}) pages
        where kind = 'bucket' and hasho_bucket in ({_OLD_BUCKET}, {_NEW_BUCKET})"""
    copies = f"select count(*) > count(distinct ctid) from ({pages}) pages, hash_page_items(page)"
    found = tuple(one(connection, flags)), one(connection, copies)
    assert found == (STAGES[stage].flags, STAGES[stage].has_copies), f"{stage} was not reached: {found}"


def interrupted_split(rng):
    """Return a piece that must be the last before a crash."""
    stage, splits = rng.choice(list(STAGES)), []

    def split(server):
        with server.connect(SUPERUSER) as connection:
            connection.execute(f"alter default privileges grant all on tables to {OWNER}")
            splits.append(split_a_bucket(connection, "halved"))

    keys = (COMMON_KEY, 0, *range(10002, 10100, 5))
    questions = [Question(f"select id from halved where k = {key}", "halved_k") for key in keys]
    write = Write("insert into halved select -n, 10000 + n from generate_series(1, 2000) n")

    def cut(bindir, directory):
        splits[-1].cut(bindir, directory, stage)

    return Piece("halved", [split], [*questions, write, *questions], {"hash split"}, after_crash=cut)
