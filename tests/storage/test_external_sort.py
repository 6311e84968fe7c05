"""The external sort against Python's own stable sort."""

import errno
import math
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pagelab.errors import PagelabError, Refused
from pagelab.progress import Step
from pagelab.storage.kernels.jit import kernel
from pagelab.storage.sort import BytesKey, ExternalSort, IntegerKey, Records, SortSummary
from pagelab.storage.sort.tape import read_file


def key_function(key):
    if isinstance(key, IntegerKey):
        end = key.at + key.size_bytes
        return lambda record: int.from_bytes(record[key.at : end], "little", signed=key.signed)
    if key.counted:
        return lambda record: record[key.at + 2 :][: int.from_bytes(record[key.at : key.at + 2], "little")]
    return lambda record: record[key.at :][: key.size_bytes]


def check_sort(records, key, work_mem, batch_size=997):
    with ExternalSort(key, work_mem) as sort:
        for start in range(0, len(records), batch_size):
            sort.add(Records.from_bytes(records[start : start + batch_size]))
        batches = list(sort.batches())
    assert [record for batch in batches for record in batch] == sorted(records, key=key_function(key))
    return sort.summary


def rows(count, width=64, seed=0):
    return np.random.default_rng(seed).integers(-(1 << 63), 1 << 63, (count, width // 8))


def sorted_rows(sort, width=64):
    return np.concatenate([batch.data for batch in sort.batches()]).view(np.int64).reshape(-1, width // 8)


def sort_rows(table, work_mem, **options):
    with ExternalSort(IntegerKey(), work_mem, **options) as sort:
        sort.add(Records.from_array(table))
        result = sorted_rows(sort, table[0].nbytes)
    assert np.array_equal(result, table[np.argsort(table[:, 0], kind="stable")])
    return sort.summary


def open_files(directory, process="self"):
    links = [f"/proc/{process}/fd/{name}" for name in os.listdir(f"/proc/{process}/fd")]
    return [link for link in links if os.path.realpath(link).startswith(f"{directory}/")]


def random_case(seed):
    """Few letters and shared prefixes make ties, at every depth of the key."""
    chance = random.Random(seed)
    at, size = chance.choice([0, 1, 5]), chance.choice([1, 6, 7, 8, 14, 15, 30])
    key = [
        IntegerKey(at, seed // 4 % 8 + 1, signed=chance.random() < 0.5),
        BytesKey(at, size),
        BytesKey(at),
        BytesKey(at, counted=True),
    ][seed % 4]
    letters = chance.choice([b"\0", b"\0\xff", b"\0\x08\x7f\x80\xff", bytes(range(256))])
    prefixes = [bytes(chance.choices(letters, k=chance.choice([0, 0, 6, 7, 20]))) for _ in range(3)]
    records = []
    for number in range(chance.choice([20, 3000, 12000])):
        length = key.size_bytes or chance.randrange(30)
        text = (chance.choice(prefixes) + bytes(chance.choices(letters, k=length)))[:length]
        count = len(text).to_bytes(2, "little") if seed % 4 == 3 else b""
        payload = b"" if seed % 4 == 2 else b"%d" % number + bytes(chance.choice([0, 0, 0, 3, 245]))
        records.append(chance.randbytes(at) + count + text + payload)
    return records, key, chance.choice(["64kB", 100_003, "1MB", "16MB"])


@pytest.mark.parametrize("seed", range(64))
def test_random_records_come_back_in_stable_order(seed):
    check_sort(*random_case(seed))


@pytest.mark.wide
def test_many_more_random_cases():
    for seed in range(64, 700):
        check_sort(*random_case(seed))


KEY_SHAPES = {
    "random": lambda keys: keys,
    "ascending": np.sort,
    "descending": lambda keys: np.sort(keys)[::-1],
    "ascending stretches": lambda keys: np.sort(keys).reshape(-1, 50)[np.argsort(keys[::50])].reshape(-1),
    "ascending with ties": lambda keys: np.sort(keys % 7),
    "equal": lambda keys: keys * 0,
    "few": lambda keys: keys % 3,
    "extremes": lambda keys: np.where(keys < 0, -(1 << 63), (1 << 63) - 1),
    "every magnitude": lambda keys: keys >> (keys & 63),
    "one outlier": lambda keys: np.append(keys[1:] % 50_000, 1 << 62),
}


@pytest.mark.parametrize("work_mem", ["64kB", "1MB", "32MB"])
@pytest.mark.parametrize("shape", KEY_SHAPES)
def test_awkward_integer_keys(shape, work_mem):
    table = rows(150_000, 16)
    table[:, 0] = KEY_SHAPES[shape](table[:, 0])
    sort_rows(table, work_mem)


def test_no_records_and_empty_records():
    assert check_sort([], BytesKey(), "64kB") == SortSummary(0, 0, 0, 0)
    assert check_sort([b"", b"\0", b""] * 5000, BytesKey(), "64kB").runs > 1


def test_lengths_on_both_sides_of_the_short_frame_and_up_to_the_limit():
    chance, longest = random.Random(1), 64 * 1024 // 16 - 4
    lengths = [8, 253, 254, 255, 256, longest - 1, longest] * 150
    assert check_sort([chance.randbytes(length) for length in lengths], IntegerKey(), "64kB").merge_passes > 1
    with ExternalSort(IntegerKey(), "64kB") as sort, pytest.raises(Refused, match="too long"):
        sort.add(Records.from_bytes([bytes(longest + 1)]))


def test_records_longer_than_a_batch_with_long_equal_keys():
    records = [bytes(400_000) + bytes([number * 7 % 5]) for number in range(60)]
    assert check_sort(records, BytesKey(), "12MB").runs > 1


def test_a_record_costs_its_bytes_and_one_entry_at_every_width():
    arena_bytes = 256 * 1024 * 15 // 16 - 16
    for width in range(56, 137, 8):
        fitting = arena_bytes // (width + 16)
        assert sort_rows(rows(fitting, width), "256kB").runs == 0
        assert sort_rows(rows(fitting + 1, width), "256kB").runs == 2


@pytest.mark.parametrize("runs", [2, 14, 15, 27, 196, 197])
def test_no_more_passes_than_the_budget_forces(runs):
    order, per_run = 14, 767  # At 64kB and 64 bytes.
    summary = sort_rows(rows(runs * per_run), "64kB")
    assert (summary.runs, summary.merge_passes) == (runs, math.ceil(math.log(runs, order) - 1e-9))
    if runs == order + 1:  # Only two runs are written twice.
        assert summary.temp_bytes == (runs + 2) * per_run * 65


def test_a_short_last_run_stays_in_memory():
    assert sort_rows(rows(2 * 767 + 300), "64kB") == SortSummary(2 * 767 + 300, 3, 1, 2 * 767 * 65)
    assert sort_rows(rows(2 * 767 + 500), "64kB").temp_bytes == (2 * 767 + 500) * 65


def test_threads_add_to_one_sort():
    table = rows(40_000)
    with ExternalSort(IntegerKey(), "128kB") as sort, ThreadPoolExecutor(4) as pool:
        list(pool.map(sort.add, map(Records.from_array, np.split(table, 100))))
        assert np.array_equal(sorted_rows(sort), table[np.argsort(table[:, 0])])


def test_progress_reaches_the_end_of_each_phase():
    events = []
    sort_rows(rows(30_000), "64kB", progress=events.append)
    last = {event.label: event for event in events if isinstance(event, Step)}
    assert last.pop("Sorting records").total is None
    assert list(last) == ["Merging sorted runs, pass 1", "Reading sorted records"]
    assert all(step.done == step.total > 0 for step in last.values())


def test_peak_memory_stays_within_the_budget_and_the_constant():
    script = """
import re, numpy as np
from pagelab.storage.sort import *
def status(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
def run(work_mem, batches):
    with ExternalSort(IntegerKey(), work_mem) as sort:
        for _ in range(batches):
            sort.add(Records.from_array(np.random.default_rng().integers(0, 1 << 60, (500, 8))))
        assert sum(map(len, sort.batches())) == 500 * batches
run("64kB", 40)
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
run("16MB", 2000)
print(status("VmHWM") - before)
"""
    peak_kb = int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert 14 * 1024 < peak_kb <= (16 + 2) * 1024


def test_the_temporary_file_has_no_name_and_goes_with_a_killed_process(tmp_path):
    script = f"""
import numpy as np
from pagelab.storage.sort import *
sort = ExternalSort(IntegerKey(), "64kB", directory={str(tmp_path)!r})
sort.add(Records.from_array(np.arange(50_000)))
print(flush=True)
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        (file,) = map(os.stat, open_files(tmp_path, child.pid))
        child.send_signal(signal.SIGKILL)
    assert (file.st_size > 0, file.st_nlink, file.st_mode & 0o077) == (True, 0, 0)
    assert list(tmp_path.iterdir()) == []


def test_merged_runs_give_their_disk_space_back(tmp_path):
    with ExternalSort(IntegerKey(), "64kB", directory=tmp_path) as sort:
        sort.add(Records.from_array(rows(196 * 767)))
        batches = sort.batches()
        next(batches)
        (file,) = map(os.stat, open_files(tmp_path))
        assert file.st_blocks * 512 < 0.6 * sort.summary.temp_bytes
        batches.close()
        assert open_files(tmp_path) == []


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(OSError(errno.ENOSPC, ""), PagelabError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_of_any_write_closes_the_sort(tmp_path, monkeypatch, fault, expected):
    real_write, table = os.pwrite, rows(15 * 767)

    def write(*arguments):
        if next(countdown) == 0:
            raise fault
        return real_write(*arguments)

    monkeypatch.setattr(os, "pwrite", write)
    countdown = iter(range(1, 1000))
    sort_rows(table, "64kB")
    for failing in range(0, next(countdown) - 1, 3):
        countdown = iter(range(-failing, 1))
        sort = ExternalSort(IntegerKey(), "64kB", directory=tmp_path)
        with pytest.raises(expected):  # noqa: PT012
            sort.add(Records.from_array(table))
            list(sort.batches())
        assert open_files(tmp_path) == []
        with pytest.raises(Refused, match="closed"):
            sort.batches()


def test_short_writes_lose_nothing(monkeypatch):
    real_write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, at: real_write(descriptor, data[:1000], at))
    sort_rows(rows(5000), "64kB")


def test_a_truncated_temporary_file_is_an_error(tmp_path):
    with ExternalSort(IntegerKey(), "64kB", directory=tmp_path) as sort:
        sort.add(Records.from_array(rows(1600)))
        os.truncate(open_files(tmp_path)[0], 70_000)
        with pytest.raises(PagelabError, match=f'cannot read the sort\'s temporary file in "{tmp_path}"'):
            list(sort.batches())


def test_kernels_see_why_a_read_failed():
    def read(descriptor, data):
        return read_file(descriptor, data, 0, 8, 0)

    assert kernel(read)(-1, np.zeros(8, np.uint8)) == read(-1, np.zeros(8, np.uint8)) == -errno.EBADF


@pytest.mark.parametrize(
    ("key", "records", "message"),
    [
        (IntegerKey(1), Records.from_bytes([bytes(9), bytes(8)]), "record 1 .* ends before its key"),
        (BytesKey(3), Records.from_bytes([bytes(3), bytes(2)]), "record 1 .* ends before its key"),
        (BytesKey(counted=True), Records.from_bytes([b"\1\0a", b"\2\0a"]), "record 1 .* ends before its key"),
        (BytesKey(), Records(np.zeros(9, np.uint8), np.array([0, 5, 10])), "record 1 .* not lie within"),
        (BytesKey(), Records(np.zeros(9, np.uint8), np.array([0, 5, 4])), "record 1 .* not lie within"),
        (BytesKey(), Records(np.zeros(9, np.uint8), np.array([-1, 5])), "record 0 .* not lie within"),
        (BytesKey(), Records(np.zeros(9, np.uint8), np.array([], int)), "no bounds"),
        (BytesKey(), Records(np.zeros(9), np.array([0, 9])), "uint8"),
        (BytesKey(), [b"text"], "type list"),
    ],
)
def test_a_bad_batch_is_refused_whole_and_the_sort_goes_on(key, records, message):
    with ExternalSort(key, "64kB") as sort:
        with pytest.raises(Refused, match=message):
            sort.add(records)
        sort.add(Records.from_bytes([bytes(20)]))
        assert [list(batch) for batch in sort.batches()] == [[bytes(20)]]


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: ExternalSort(IntegerKey(), 64 * 1024 - 1),
        lambda: ExternalSort(IntegerKey(), "1TB"),
        lambda: ExternalSort(IntegerKey(), "plenty"),
        lambda: ExternalSort(IntegerKey(), "1MB", directory="/nonexistent"),
        lambda: ExternalSort(len, "1MB"),
        lambda: IntegerKey(size_bytes=9),
        lambda: IntegerKey(at=-1),
        lambda: BytesKey(size_bytes=0),
        lambda: BytesKey(size_bytes=4, counted=True),
        lambda: Records.from_array(np.array([b"a", None])),
    ],
)
def test_bad_settings_are_refused(attempt):
    with pytest.raises(Refused):
        attempt()


def test_records_are_read_once_and_not_after_closing():
    with ExternalSort(IntegerKey(), "64kB") as sort:
        sort.add(Records.from_array(rows(10_000)))
        batches = sort.batches()
        next(batches)
        for misuse in (sort.batches, lambda: sort.add(Records.from_array(rows(1)))):
            with pytest.raises(Refused, match="already being read"):
                misuse()
    with pytest.raises(Refused, match="closed"):
        next(batches)
