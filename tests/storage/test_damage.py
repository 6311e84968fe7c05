"""Damage gives an error that names the file and block. Each test harms one copy, and `harm` undoes it."""

import os
import re
import struct
import subprocess
from pathlib import Path

import pytest

from pagelab.errors import Corrupt, Refused
from pagelab.storage import inspect_block, inspect_cluster, open_cluster, scan_dead_items
from support.histories import patch_control, resegment


@pytest.fixture(scope="module")
def checked(sample_of, module_scratch):
    path = sample_of("4k").copy(module_scratch / "checked")
    resegment(path, 16)
    return path


@pytest.fixture(scope="module")
def unchecked(sample_of, module_scratch):
    return sample_of("8k").copy(module_scratch / "unchecked")


def file_of(path, name):
    return Path(open_cluster(path).find_relation(name, "postgres").path)


def damage_of(path, name):
    [report] = inspect_cluster(open_cluster(path), database="postgres", relation=name).relations
    return [(Path(damage.file), damage.block, damage.reason) for damage in report.damage]


def assert_refused_at(path, name, file, block, words):
    """By `inspect_cluster`, which goes on, and by the scan, which stops."""
    found_file, found_block, reason = damage_of(path, name)[0]
    assert (found_file, found_block) == (file, block)
    assert re.search(words, reason), reason
    cluster = open_cluster(path)
    with pytest.raises(Corrupt, match=re.escape(f'block {block} of "{file}"')):
        list(scan_dead_items(cluster, cluster.find_relation(name, "postgres")))


def test_checksum_failures_are_those_of_pg_checksums(sample_of, scratch, harm):
    sample = sample_of("4k")
    path = sample.copy(scratch / "d")
    churn, far, index = (file_of(path, name) for name in ("churn", "far", "churn_pkey"))
    places = [(churn, 0), (churn, 17), (far, 2), (index, 1), (f"{churn}_vm", 0), (f"{churn}_fsm", 1)]
    for file, block in [*places, (f"{file_of(path, 'loose_pkey')}_init", 0)]:
        harm.flip(file, block * 4096 + 3000)
    judge = subprocess.run([sample.bindir / "pg_checksums", "--check", path], capture_output=True, text=True)
    expected = sorted(re.findall(r'file "(.*)", block (\d+)', judge.stderr))
    reports = inspect_cluster(open_cluster(path)).relations
    assert sorted((one.file, str(one.block)) for report in reports for one in report.damage) == expected
    assert sum(report.checksum_failures for report in reports) == len(expected) == 7


def test_a_page_in_the_wrong_segment(checked, harm):
    file = file_of(checked, "churn")
    harm.write(f"{file}.1", 4096, file.read_bytes()[4096:8192])
    assert_refused_at(checked, "churn", Path(f"{file}.1"), 17, "checksum")


def test_a_page_of_zeros_is_no_damage(checked, harm):
    file = file_of(checked, "crowded")
    harm.write(file, 4096, bytes(4096))
    [report] = inspect_cluster(open_cluster(checked), relation="crowded").relations
    assert (report.live_rows, report.damage) == (3000 - 145, ())


@pytest.mark.parametrize(
    ("segment", "size", "block", "words"),
    [
        ("", 4096 * 3, 3, "truncated"),
        (".1", 4096 + 100, 17, "ends 100 bytes into"),
        (".1", 0, 16, "is empty"),
        (".1", None, 16, "is missing"),
        ("", None, 0, "is missing"),
        ("", 4096 * 17, 16, "longer than a segment"),
    ],
)
def test_segments_of_the_wrong_length(checked, harm, segment, size, block, words):
    file = Path(f"{file_of(checked, 'churn')}{segment}")
    harm.resize(file, size)
    assert_refused_at(checked, "churn", file, block, words)


def test_a_missing_only_file(checked, harm):
    file = file_of(checked, "far")
    harm.resize(file, None)
    assert_refused_at(checked, "far", file, 0, "missing")


def test_a_cut_between_blocks_shows_in_the_map_or_in_relpages(unchecked, harm):
    file = file_of(unchecked, "visible")
    harm.resize(file, 8192 * 4)
    assert [(found[:2], "truncated" in found[2]) for found in damage_of(unchecked, "visible")] == [
        ((file, 4), True)
    ]
    harm.resize(f"{file}_vm", None)
    assert "cut short" in inspect_cluster(open_cluster(unchecked), relation="visible").warnings[-1]


def test_a_file_that_shrinks_while_it_is_read(checked, harm):
    cluster = open_cluster(checked)
    churn = cluster.find_relation("churn")
    scan = scan_dead_items(cluster, churn, jobs=1)
    next(scan)
    harm.resize(f"{churn.path}.1", 4096)
    with pytest.raises(Corrupt, match=r"(?s)block 17 of .*shrank"):
        list(scan)


@pytest.mark.parametrize("log", ["pg_xact", "pg_multixact/offsets", "pg_multixact/members"])
@pytest.mark.parametrize("size", [None, 8])
def test_a_missing_or_short_log_segment(checked, harm, log, size):
    cluster = open_cluster(checked)
    churn = cluster.find_relation("churn")
    harm.resize(checked / log / "0000", size)
    cluster._directory.log_cache.logs.places[:] = 0  # The catalogs may have needed it first.
    with pytest.raises(
        Corrupt, match=rf'(?s)block \d+ of "{churn.path}.*{log}/0000", which is missing or cut'
    ):
        list(scan_dead_items(cluster, churn))


def pointer(start, flags, length):
    return struct.pack("<I", start | flags << 15 | length << 17)


LAST_ROW = 8192 - 32


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({10: b"\x08\x00"}, "unknown flags"),
        ({12: b"\x10\x00"}, "bounds"),
        ({12: b"\xff\xff"}, "bounds"),
        ({16: b"\x08\x20"}, "bounds"),
        ({14: b"\x00\x00"}, "never used"),
        ({18: b"\x04\x10"}, "page size"),
        ({16: b"\xf8\x1f"}, "special area of 8"),
        ({12: struct.pack("<HH", 24 + 4 * 292, 2000)}, "292 line pointers"),
        ({24: pointer(LAST_ROW, 1, 33)}, "Line pointer 1 has"),
        ({24: pointer(LAST_ROW, 1, 23)}, "Line pointer 1 has"),
        ({24: pointer(LAST_ROW + 1, 1, 28)}, "Line pointer 1 has"),
        ({24: pointer(24, 1, 28)}, "Line pointer 1 has"),
        ({24: pointer(0, 2, 0)}, "redirects to 0"),
        ({24: pointer(1, 2, 0)}, "redirects to 1"),
        ({24: pointer(30000, 2, 0)}, "redirects to 30000"),
        ({LAST_ROW + 22: b"\x20"}, "header length"),
        ({LAST_ROW + 20: b"\x00\x48"}, "moved"),
        ({LAST_ROW: struct.pack("<I", 10**6), LAST_ROW + 20: b"\x00\x08"}, "transaction 1000000"),
        ({LAST_ROW + 4: struct.pack("<I", 10**6), LAST_ROW + 20: b"\x00\x11"}, "multixact 1000000"),
        (
            {24 + 4: pointer(1, 2, 0), LAST_ROW: struct.pack("<4IHHH", 9, 9, 0, 0, 1, 0xC001, 0x0500)},
            "line pointer 2 is a loop",
        ),
    ],
)
def test_damaged_pages_without_checksums(unchecked, harm, changes, words):
    file = file_of(unchecked, "visible")
    for at, content in changes.items():
        harm.write(file, 2 * 8192 + at, content)
    assert_refused_at(unchecked, "visible", file, 2, words)
    cluster = open_cluster(unchecked)
    assert re.search(
        words, inspect_block(cluster, cluster.find_relation("visible", "postgres"), 2).damage.reason
    )


def test_one_damaged_catalog_leaves_the_other_databases(checked, harm):
    harm.flip(checked / "base/1/1259", 4000)
    inspection = inspect_cluster(open_cluster(checked))
    assert [one.name for one in inspection.databases if one.error] == ["template1"]
    assert f'block 0 of "{checked}/base/1/1259"' in inspection.databases[-1].error
    assert any(one.name == "churn" for one in inspection.relations)


@pytest.mark.parametrize("pattern", ["global/pg_filenode.map", "base/5/pg_filenode.map", "pg_twophase/*"])
@pytest.mark.parametrize("how", ["flip", "resize"])
def test_damaged_small_files(checked, harm, pattern, how):
    [file] = checked.glob(pattern)
    getattr(harm, how)(file, 9)
    with pytest.raises(Corrupt, match=re.escape(f'"{file}" is damaged')):
        file_of(checked, "churn")


def test_a_fifo_does_not_hang(checked, harm):
    file = checked / "global/pg_filenode.map"
    harm.resize(file, None)
    os.mkfifo(file)
    with pytest.raises(Corrupt, match="not a regular file"):
        open_cluster(checked)


@pytest.mark.parametrize(
    ("at", "value", "words"), [(12, 202700001, "does not know"), (204, 4, "unusual build")]
)
def test_other_versions_and_builds(checked, harm, at, value, words):
    harm.keep(checked / "global/pg_control")
    patch_control(checked, at, value)
    with pytest.raises(Refused, match=words):
        open_cluster(checked)
