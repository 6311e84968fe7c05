"""pg_waldump judges what is read, and servers of other sizes that do the same work judge the forecast."""

import functools
import gzip
import json
import shutil

import lz4.frame
import pytest

from pagelab.errors import Refused
from pagelab.forecast import forecast_wal
from support import wal_loads
from support.wal_loads import LOADS

QUICK = "skewed updates of an indexed column"
SCALE = 0.25
# These two miss the target of 10%, as docs/benchmarks.md says. The bounds keep them from getting worse.
KNOWN_MISSES = {("TOAST, values of 3 to 7 kB", 32): 0.25, ("TOAST, values of 10 to 30 kB", 32): 0.13}


@pytest.fixture(scope="module")
def recorded(bindir, module_scratch):
    @functools.cache
    def get(spec, name, compression, checkpoint_every):
        directory = module_scratch / str(get.cache_info().misses)
        with wal_loads.running(bindir(spec), directory, {"wal_compression": compression}) as (_, connection):
            wal_loads.age(connection, LOADS[name], SCALE)
            recording = wal_loads.record(connection, LOADS[name], SCALE, checkpoint_every=checkpoint_every)
        return directory, recording, wal_loads.waldump_totals(bindir(spec), directory, recording)

    return lambda spec, name=QUICK, compression="off", every=1: get(spec, name, compression, every)


def forecast_of(directory, recording, _totals=None):
    return forecast_wal(directory, start=recording.start, end=recording.end, cluster=directory)


@pytest.mark.parametrize(
    ("spec", "compression"),
    [("8k", "off"), ("4k", "off"), ("8k", "lz4"), ("8k", "zstd"), ("8k,pg=15", "pglz")],
)
def test_it_reads_what_pg_waldump_reads(recorded, spec, compression):
    directory, recording, totals = recorded(spec, compression=compression)
    found = forecast_of(directory, recording)
    assert (found.records, found.image_bytes, found.wal_bytes) == totals
    assert (found.block_size, found.wal_compression) == (int(spec[0]) * 1024, compression)
    assert found.at(found.block_size).wal_bytes == pytest.approx(found.wal_bytes, abs=2)
    assert "public.t" in [each.name for each in found.relations[:2]]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        pytest.param(
            name, size, marks=[] if size == 4 and name in (QUICK, "random-key inserts") else pytest.mark.wide
        )
        for name in LOADS
        for size in (4, 32)
    ],
)
def test_another_size_writes_what_was_forecast(recorded, name, size):
    *_, (_, _, real_bytes) = recorded(f"{size}k", name)
    found = forecast_of(*recorded("8k", name))
    is_mostly_scaled = found.at(size * 1024).scaled_percent > 50
    assert is_mostly_scaled == ((name, size) == ("TOAST, values of 3 to 7 kB", 32))
    error = KNOWN_MISSES.get((name, size), 0.1)
    assert found.at(size * 1024).wal_bytes == pytest.approx(real_bytes, rel=error)


def test_compression_and_rarer_checkpoints_save_what_was_forecast(recorded):
    found = forecast_of(*recorded("8k"))
    for method in ("lz4", "zstd"):
        *_, (_, _, real_bytes) = recorded("8k", compression=method)
        assert found.at(8192).with_compression[method] == pytest.approx(real_bytes, rel=0.1)
    *_, (_, _, real_bytes) = recorded("8k", every=2)
    assert found.rarer_checkpoints[0].wal_bytes == pytest.approx(real_bytes, rel=0.05)


def test_a_compressed_archive_gives_the_same_and_damage_is_reported(pagelab, recorded, scratch):
    directory, _, _ = recorded("8k")
    segments = sorted((directory / "pg_wal").glob("0*"))
    for number, segment in enumerate(segments):
        suffix, compress = (
            (".gz", functools.partial(gzip.compress, compresslevel=1)),
            (".lz4", lz4.frame.compress),
        )[number % 2]
        (scratch / (segment.name + suffix)).write_bytes(compress(segment.read_bytes()))
    whole = forecast_wal(directory)
    found = json.loads(pagelab("forecast", "wal", scratch, "--json").stdout)
    assert (found["wal_bytes"], found["gaps"]) == (whole.wal_bytes, [])
    assert [each["wal_bytes"] for each in found["sizes"]] == [each.wal_bytes for each in whole.sizes]

    shutil.copytree(directory / "pg_wal", scratch / "damaged")
    with (scratch / "damaged" / segments[0].name).open("r+b") as file:
        file.seek(8_000_000)
        file.write(b"\xff" * 100)
    assert "missing or damaged in 1 place" in " ".join(
        pagelab("forecast", "wal", scratch / "damaged").stdout.split()
    )
    damaged = forecast_wal(scratch / "damaged")
    assert damaged.checkpoint_cycles == whole.checkpoint_cycles
    assert damaged.at(32768).wal_bytes == pytest.approx(whole.at(32768).wal_bytes, rel=0.01)
    assert damaged.rarer_checkpoints[0].wal_bytes == pytest.approx(
        whole.rarer_checkpoints[0].wal_bytes, rel=0.01
    )


def test_bad_requests_are_refused(recorded, scratch):
    directory, other = (recorded(spec)[0] for spec in ("8k", "4k"))
    for place, options, said in (
        (scratch, {}, "no WAL segments"),
        (directory, {"start": "soon"}, "not an LSN"),
        (directory, {"start": "FF/0"}, "no WAL records"),
        (directory, {"cluster": other}, "another cluster"),
    ):
        with pytest.raises(Refused, match=said):
            forecast_wal(place, **options)


def test_a_few_values_that_leave_toast_do_not_shrink_their_table(recorded):
    """initdb fills pg_proc, of whose rows a few are toasted at 8k."""
    directory, _, _ = recorded("8k")
    found = forecast_wal(directory, end="0/1C00000", cluster=directory)
    [functions] = [each for each in found.relations if (each.database_oid, each.file_number) == (1, 1255)]
    assert functions.sizes[-1].wal_bytes > functions.wal_bytes
