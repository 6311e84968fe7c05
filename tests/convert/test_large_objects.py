"""Large objects are cut into other chunks, and stay compressed."""

import random

import numpy as np
import pytest
from judging import assert_sound, one, serve

from pagelab import Refused, check_conversion, convert_cluster
from pagelab.server.private_server import create_private_cluster
from pagelab.storage.format import pglz_writer as pglz
from pagelab.storage.format.compression import PGLZ, expand

OBJECTS = """
create function noise(bytes int) returns bytea language sql as $$
    select string_agg(sha256(int4send(n) || int4send(bytes)), '') from generate_series(1, bytes / 32) n $$;
create function prose(rows int) returns bytea language sql as $$
    select string_agg(format('{"id": %s, "name": "customer %s", "city": "%s", "paid": %s}',
        n, n * 7919 % 100003, (array['Oslo', 'Lima', 'Kyoto'])[1 + n % 3], n % 2 = 0), E'\n')::bytea
    from generate_series(1, rows) n $$;
select lo_from_bytea(9001, prose(12000)), lo_from_bytea(9002, noise(200000)), lo_from_bytea(9003, '');
select lo_from_bytea(9004, string_agg(noise(n * 160) || prose(n % 5 * 20 + 1), ''))
from generate_series(1, 40) n;
select lo_create(9005), lo_put(9005, 70001, 'far'), lo_put(9005, 5, prose(3)),
    lo_put(9005, 9000, noise(3200));
select lo_from_bytea(9006, 'short'), lo_truncate(lo_open(9006, 131072), 10240);
select lo_from_bytea(9007, decode(repeat('00', 300000), 'hex'));
select lo_from_bytea(10000 + n, prose(n)) from generate_series(1, 150) n;
set default_toast_compression = lz4;
select lo_from_bytea(9008, prose(6000));
"""
CONTENTS = "select oid, md5(lo_get(oid)) from pg_largeobject_metadata order by 1"
WRITES = "select lo_put(oid, 1500, 'patch') from pg_largeobject_metadata"
SIZE = "select pg_relation_size('pg_largeobject')"
ROUTES = [
    ("8k", "4k"),
    ("4k,pg=15", "8k,pg=15"),
    *(
        pytest.param(*route, marks=pytest.mark.wide)
        for route in [("8k", "32k"), ("32k", "1k"), ("1k", "32k")]
    ),
]


def loaded(bindir, directory):
    """Make the objects. Return their size and contents, and the contents after some trial writes."""
    create_private_cluster(bindir, directory, ["--wal-segsize=1"])
    with serve(bindir, directory) as server, server.connect() as connection:
        connection.execute(OBJECTS)
        return observed(connection)


def observed(connection):
    size, contents = one(connection, SIZE), connection.execute(CONTENTS).fetchall()
    with connection.transaction(force_rollback=True):
        connection.execute(WRITES)
        return size, contents, connection.execute(CONTENTS).fetchall()


@pytest.mark.parametrize(("source", "target"), ROUTES)
def test_large_objects_read_the_same_and_take_no_more_room(scratch, bindir, source, target):
    old, new = scratch / "old", scratch / "new"
    old_size, *wanted = loaded(bindir(source), old)
    restored_size, *_ = loaded(bindir(target), scratch / "restored")
    check = check_conversion(old, new, bindir=bindir(target))
    done = convert_cluster(old, new, bindir=bindir(target), work_mem="1MB")
    with serve(bindir(target), new) as server:
        with server.connect() as connection:
            size, *found = observed(connection)
        assert_sound(server)
    assert found == wanted
    foreseen = {(one.database, one.name): one.new_bytes for one in check.relations}
    assert foreseen["postgres", "pg_largeobject"] == size
    # Shorter chunks compress less well, in the server's hands too.
    assert size <= (old_size if done.block_size > done.old_block_size else restored_size) * 1.03


def test_streams_expand_to_what_was_compressed_and_joined():
    rng, scratch = random.Random(1), np.empty(pglz.SCRATCH_BYTES, np.uint8)
    for size in [*range(40), 272, 273, 274, 275, 276, pglz.LONGEST_INPUT_BYTES] * 3:
        words = [rng.randbytes(rng.choice([1, 2, 3, 17, 18, 19, 300])) for _ in range(rng.choice([1, 5, 99]))]
        raw = np.frombuffer(bytearray(b"".join(rng.choices(words, k=size))[:size]), np.uint8)
        stream, joined = (np.empty(pglz.most_stream_bytes(room), np.uint8) for room in (size, 2 * size + 600))
        length, items, _ = pglz.compress(raw, stream, scratch)
        assert pglz.count_items(stream[:length]) == items

        zeros = rng.choice([0, 1, 2, 3, 4, 274, 276, 600])
        before = pglz.append_zeros(joined, pglz.append_literals(joined, pglz.EMPTY, raw), zeros)
        tail = pglz.append_stream(joined, before, stream[:length], items)
        assert tail[:2] == pglz.tail_after(before, length, items)[:2]
        output = np.empty(2 * size + zeros, np.uint8)
        assert expand(PGLZ, joined[: tail[0]], output)
        assert output.tobytes() == raw.tobytes() + bytes(zeros) + raw.tobytes()


def test_an_object_may_end_exactly_at_the_new_limit(old_with, scratch, bindir):
    most_bytes = (2**31 - 1) * 1024
    old = old_with(f"select lo_create(1), lo_put(1, {most_bytes - 3}, 'abc')")
    convert_cluster(old, scratch / "new", block_size="4k")
    with serve(bindir("4k"), scratch / "new") as server, server.connect() as connection:
        assert connection.execute(f"select lo_get(1, {most_bytes - 3}, 9)").fetchone() == (b"abc",)
    with serve(bindir("8k"), old) as server, server.connect() as connection:
        connection.execute(f"select lo_put(1, {most_bytes}, 'd')")
    with pytest.raises(Refused, match="is too long"):
        convert_cluster(old, scratch / "longer", block_size="4k")
