"""Real perf on real servers. A small library plants the slowdown, so that no second build is needed."""

import ctypes
import errno
import json
import os
import platform
import shutil
import signal
import struct
import subprocess
from pathlib import Path

import pytest
from selenium.webdriver import Keys

import pagelab as library
from pagelab.lab.meters.profiling import meter
from pagelab.lab.rounds import profile_passes as passes
from support import PAGELAB, REPOSITORY, is_running, output_of, wait_until
from support.browser import chromium, show
from support.manual import section

PLANTED = REPOSITORY / "tests/support/planted"
EXTRA_WORK = REPOSITORY / "benchmarks/patches/extra-work.patch"
WORKLOAD = '''
setup = """
CREATE FUNCTION planted(int) RETURNS bigint AS 'planted' LANGUAGE C PARALLEL SAFE;
CREATE FUNCTION off_the_clock(int) RETURNS bigint AS 'planted' LANGUAGE C;
"""
before = "SELECT off_the_clock(500000)"
run = "SELECT planted(500000) >= 0"
'''


def hurry(patch):
    patch.setattr(passes, "WANTED_PASSES", passes.LEAST_PASSES)
    patch.setattr(passes, "PASS_SECONDS", 0.15)
    patch.setattr(passes, "PATIENCE_SECONDS", 1)


@pytest.fixture(scope="module")
def sides(bindir, module_scratch):
    """One server, with the library built in two ways."""
    headers = output_of(bindir("8k") / "pg_config", "--includedir-server")
    source = shutil.copyfile(PLANTED / "planted.c", module_scratch / "planted.c")
    specs = []
    for name, flags in (("plain", []), ("divides", ["-DDIVIDE"])):
        (directory := module_scratch / name).mkdir()
        output_of(
            "cc",
            "-O2",
            "-g",
            "-shared",
            "-fPIC",
            f"-I{headers}",
            *flags,
            source,
            "-o",
            directory / "planted.so",
        )
        specs.append(f"bindir={bindir('8k')},name={name},set.dynamic_library_path={directory}")
    (module_scratch / "planted.toml").write_text(WORKLOAD)
    return specs


@pytest.fixture(scope="module")
def planted(sides, lab_cache, module_scratch):
    with pytest.MonkeyPatch.context() as patch:
        hurry(patch)
        patch.setenv("PAGELAB_CACHE", str(lab_cache))
        workload, out = module_scratch / "planted.toml", module_scratch / "run"
        return library.compare(*sides, workloads=[workload], budget="1ms", profile=True, out=out)


def test_the_planted_function_ranks_first_with_its_division_and_source(planted):
    [result] = planted.results
    first = result.suspects[0]
    assert (first.function, first.module) == ("mix", "planted.so")
    assert first.change_seconds > 0.5 * (result.profile.variant_seconds - result.profile.baseline_seconds)
    assert [suspect.change_seconds for suspect in result.suspects] == sorted(
        (suspect.change_seconds for suspect in result.suspects), reverse=True
    )

    [division] = [division for suspect in result.suspects for division in suspect.divisions]
    lines = (PLANTED / "planted.c").read_text().splitlines()
    assert (division.side, division.instruction.source) == ("variant", "value /= divisor;")
    assert lines[division.instruction.line - 1].strip() == "value /= divisor;"
    assert division.instruction.address in [each.address for each in first.variant_instructions]
    assert not any("div" in each.text for each in first.baseline_instructions)


def test_stacks_are_whole_and_hold_only_what_was_on_the_clock(planted):
    profile = planted.results[0].profile
    for position, (name, seconds) in enumerate(
        (("plain", profile.baseline_seconds), ("divides", profile.variant_seconds))
    ):
        lines = (planted.directory / f"profiles/planted/{position}-{name}.folded").read_text().splitlines()
        stacks = {stack: int(nanoseconds) for stack, nanoseconds in (line.rsplit(" ", 1) for line in lines)}
        whole = [each for each in stacks if each.startswith("main;PostmasterMain;") and ";planted;" in each]
        assert sum(map(stacks.get, whole)) > 0.5 * sum(stacks.values())
        assert not any("off_the_clock" in stack for stack in stacks)
        assert sum(stacks.values()) / 1e9 == pytest.approx(seconds, rel=0.4)  # The two timers agree.


def test_every_form_names_the_suspect_and_the_run_keeps_it(planted, pagelab):
    shown = " ".join(pagelab("report", planted.directory).stdout.split())
    assert "In mix, divides has a division that plain lacks" in shown
    assert "Hottest instructions of mix on divides" in shown
    assert "| mix (planted.so) |" in library.format_run(planted, "markdown")
    document = json.loads(library.format_run(library.read_run(planted.directory), "json"))
    assert document["suspects"][0] == document["results"][0]["suspects"][0]
    assert document["suspects"][0]["function"] == "mix"
    manual = section("causes", "Profiles")
    keys = [*document["suspects"][0], *document["results"][0]["profile"]]
    keys += document["suspects"][0]["variant_instructions"][0]
    assert [key for key in keys if f"`{key}" not in manual] == []


def test_flame_graphs_switch_zoom_and_search(planted, scratch):
    (page := scratch / "report.html").write_text(library.format_run(planted, "html"))
    with chromium() as browser:

        def find(selector):
            return [each for each in browser.find_elements("css selector", selector) if each.is_displayed()]

        def widest(name):
            return max(find(f'.flame b[title^="{name}:"]'), key=lambda frame: frame.rect["width"])

        show(browser, page)
        whole = widest("all").rect["width"]
        assert widest("mix").get_attribute("class") == "grown"

        find(".tabs label")[2].click()
        mix, steady = widest("mix"), widest("steady")
        share = float(mix.get_attribute("title").rpartition(", ")[2].rstrip("%"))
        assert mix.rect["width"] == pytest.approx(whole * share / 100, abs=2)
        mix.click()
        assert mix.rect["width"] == pytest.approx(whole, abs=2)
        assert steady.rect["width"] < 1
        find(".reset")[0].click()
        assert mix.rect["width"] + steady.rect["width"] <= whole + 1

        [search], [matched] = find("[type=search]"), browser.find_elements("css selector", "output")
        search.send_keys("MAIN")  # Several in each stack, which count once.
        assert 50 < float(matched.text.partition("%")[0]) <= 100
        search.send_keys("(")
        assert matched.text == "No match"
        find(".symbol")[0].click()
        assert {frame.text for frame in find(".match")} <= {"mix", ""}
        assert float(matched.text.partition("%")[0]) >= share - 0.1
        search.send_keys(Keys.ENTER)
        assert mix.rect["width"] == pytest.approx(whole, abs=2)
        assert browser.get_log("browser") == []

        show(browser, page, scripts=False)
        find(".tabs label")[1].click()
        assert "shade" in widest("steady").get_attribute("class")


def path_without(directory, program):
    """A PATH with all else that ours has."""
    directory.mkdir()
    for place in filter(os.path.isdir, os.get_exec_path()):
        for name in set(os.listdir(place)) - set(os.listdir(directory)) - {program}:
            (directory / name).symlink_to(Path(place, name))
    return str(directory)


def refuse_perf_events():
    """In this process and its children, as a container's seccomp profile does."""
    number = {"x86_64": 298, "aarch64": 241}[platform.machine()]
    load_number, if_equal, give, fail_with, allow = 0x20, 0x15, 0x06, 0x0005_0000, 0x7FFF_0000
    steps = [(load_number, 0, 0, 0), (if_equal, 0, 1, number), (give, 0, 0, fail_with | errno.EPERM)]
    steps.append((give, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    set_no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(set_no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, filter_mode, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


@pytest.mark.parametrize("obstacle", ["missing", pytest.param("forbidden", marks=pytest.mark.wide)])
def test_without_perf_the_verdict_stands_and_says_how_to_get_it(obstacle, lab, installed, pagelab):
    options, cause, remedy = {"preexec_fn": refuse_perf_events}, "perf is forbidden", "--cap-add PERFMON"
    if obstacle == "missing":
        options = {"env": {"PATH": path_without(lab / "bin", "perf")}}
        cause, remedy = "perf is not installed", "linux-perf"
    (lab / "one.sql").write_text("SELECT 1")
    command = "compare", installed, installed, "--workload=one.sql", "--budget=1ms", "--profile", "--json"
    done = pagelab(*command, **options)
    run = json.loads(done.stdout)
    assert (run["results"][0]["rounds"], run["results"][0]["suspects"]) == (3, [])
    assert any(cause in warning and remedy in warning for warning in run["warnings"])
    assert cause in done.stderr


@pytest.mark.wide
def test_profiles_can_be_added_once_perf_is_there(compare, lab, monkeypatch):
    hurry(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", path_without(lab / "bin", "perf"))
        before = compare(files={"sum.sql": "SELECT sum(i) FROM generate_series(1, 50000) i"}, profile=True)
    after = library.run_study(before.directory)
    assert after.results[0].change_percent == before.results[0].change_percent
    assert after.suspects
    assert not any("perf" in warning for warning in after.warnings)


@pytest.mark.wide
def test_a_patch_of_the_server_is_found_through_relinked_layouts(lab):
    patched = f"8k,patch={EXTRA_WORK},set.bench.extra_turns=1500000"
    run = library.compare("8k", patched, workloads=["index-only-scan"], rounds=3, profile=True)
    first = run.suspects[0]
    assert (first.function, first.baseline_seconds, first.divisions) == ("do_extra_work", 0, ())
    assert {each.file for each in first.variant_instructions} == {"src/backend/executor/nodeIndexonlyscan.c"}
    assert "sink = sink * 31 + turn;" in [each.source for each in first.variant_instructions]
    assert "frame-pointer" not in run.variants[1]["cflags"]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("workload", "per", "caller"),
    [
        ("pgbench-read:cached", "transaction", "PortalRun"),
        ("wal-replay", "operation", "heap_redo"),
    ],
)
def test_processes_that_start_during_a_pass_are_sampled(workload, per, caller, compare, monkeypatch):
    hurry(monkeypatch)
    profile = compare(workloads=[workload], scale=0.3, profile=True).results[0].profile
    assert profile.per == per
    for stacks in (profile.baseline_stacks.samples, profile.variant_stacks.samples):
        assert any(f";{caller};" in stack for stack in stacks)
        assert not any(";CreateSharedMemoryAndSemaphores;" in stack for stack in stacks)
        assert not any(";threadRun" in stack or "PyEval" in stack for stack in stacks)


@pytest.mark.wide
def test_a_parallel_workers_time_counts_for_its_own_side(sides, module_scratch, compare, monkeypatch):
    hurry(monkeypatch)
    run = compare(
        *sides, workloads=[module_scratch / "planted.toml"], set={"debug_parallel_query": "on"}, profile=True
    )
    stacks = run.results[0].profile.variant_stacks.samples
    assert any(";ParallelWorkerMain;" in stack and stack.endswith(";mix") for stack in stacks)
    assert run.suspects[0].function == "mix" or run.suspects[0].module == "kernel"


@pytest.mark.wide
def test_an_extensions_source_is_found(sides, module_scratch, compare, installed, lab, monkeypatch):
    hurry(monkeypatch)
    for name, flags in (("old", ""), ("new", "-DDIVIDE")):
        directory = shutil.copytree(PLANTED, lab / name)
        pgxs = "PGXS = $(shell $(PG_CONFIG) --pgxs)\ninclude $(PGXS)\n"
        (directory / "Makefile").write_text(f"MODULES = planted\nPG_CPPFLAGS = {flags}\n{pgxs}")
    specs = (f"{installed},extension={name}" for name in ("new", "old"))
    run = compare(*specs, workloads=[module_scratch / "planted.toml"], profile=True)
    [division] = run.suspects[-1].divisions
    assert (division.side, division.instruction.source) == ("baseline", "value /= divisor;")


@pytest.mark.wide
def test_time_spent_waiting_is_not_blamed_on_a_function(compare, installed, monkeypatch):
    hurry(monkeypatch)
    specs = [f"{installed},set.my.nap={seconds}" for seconds in (0.01, 0.05)]
    run = compare(
        *specs, files={"nap.sql": "SELECT pg_sleep(current_setting('my.nap')::float)"}, rounds=5, profile=True
    )
    shown = " ".join(library.format_run(run).split())
    assert "The rest may be waiting" in shown
    assert "used so little CPU" in shown
    assert "The rest may be waiting" in library.format_run(run, "html")


@pytest.mark.wide
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_perf_ends_with_pagelab_and_the_rounds_are_kept(ending, lab, installed):
    def recorders():
        found = subprocess.run(
            ["ps", "-ww", "-o", "pid=,args=", "--ppid", str(process.pid)], capture_output=True, text=True
        )
        return [int(line.split()[0]) for line in found.stdout.splitlines() if " --pid=" in line]

    (lab / "one.sql").write_text("SELECT 1")
    command = [
        PAGELAB,
        "compare",
        installed,
        installed,
        "--workload=one.sql",
        "--budget=1ms",
        "--profile",
        "--out=run",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        [perf] = wait_until(recorders)
        process.send_signal(ending)
        assert "Traceback" not in process.communicate()[1]
    wait_until(lambda: not is_running(perf))
    assert library.read_run("run").results[0].rounds == 3


@pytest.mark.parametrize("lossy_passes", [1, 99])
def test_a_pass_that_loses_samples_is_not_used(compare, monkeypatch, lossy_passes):
    hurry(monkeypatch)
    read_recording, recordings = meter.read_recording, []

    def with_losses(path):
        recordings.append(path)
        yield from read_recording(path)
        if len(recordings) <= lossy_passes:
            yield "   21 102.700000: PERF_RECORD_LOST lost 100000\n"

    monkeypatch.setattr(meter, "read_recording", with_losses)
    run = compare(files={"q.sql": "SELECT count(*) FROM generate_series(1, 50000)"}, profile=True)
    if lossy_passes == 1:
        assert run.results[0].profile.passes == len(recordings) - 1
    else:
        assert run.results[0].profile is None
        assert "perf kept losing samples" in " ".join(run.warnings)
