import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from pagelab.build.builder import ensure_build
from pagelab.errors import Refused
from pagelab.registry.builds import list_builds
from support import PAGELAB, is_running, output_of, wait_until


def start_gated_build(source, gate):
    command = [PAGELAB, "builds", "add", f"source={source},configure=GATE={gate}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def configure_pids(gate):
    return (gate / "started").read_text().split() if (gate / "started").exists() else []


def path_without(scratch, *programs):
    (scratch / "path").mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name not in programs:
            (scratch / "path" / program.name).symlink_to(program)
    return str(scratch / "path")


def test_whatever_affects_the_binary_makes_another_build(source):
    variations = [
        "",
        "4k",
        "wal-block=4k",
        "segment=2GB",
        "cflags=-O1",
        "ldflags=-s",
        "assert=on",
        "cpu=native",
    ]
    builds = [ensure_build(f"source={source},block=8k,{variation}") for variation in variations]
    assert len({build.directory for build in builds}) == len(variations)
    assert ensure_build(f"source={source},set.work_mem=1MB,name=x") == builds[0]
    with (source / "src/backend/main.c").open("a") as file:
        file.write("/* changed */\n")
    assert ensure_build(f"source={source}") not in builds


def test_the_callers_cflags_do_not_leak_in(source, monkeypatch):
    monkeypatch.setenv("MAKEFLAGS", "--no-such-option")
    monkeypatch.setenv("CC", "false")
    assert ensure_build(f"source={source}").version == "18.1"


def test_two_processes_build_once(source, scratch):
    first = start_gated_build(source, scratch)
    wait_until(lambda: configure_pids(scratch))
    second = start_gated_build(source, scratch)
    assert "waiting" in second.stderr.readline()
    (scratch / "open").touch()
    assert first.communicate()[0] == second.communicate()[0]
    assert (first.returncode, second.returncode, len(configure_pids(scratch))) == (0, 0, 1)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_build_leaves_nothing_and_can_be_repeated(source, scratch, empty_home, stop):
    process = start_gated_build(source, scratch)
    [configure] = wait_until(lambda: configure_pids(scratch))
    process.send_signal(stop)
    assert "Traceback" not in process.communicate()[1]
    wait_until(lambda: not is_running(configure))
    assert list_builds() == []

    (scratch / "open").touch()
    start_gated_build(source, scratch).communicate()
    assert len(list_builds()) == 1
    assert os.listdir(empty_home / "cache/work") == []


def test_the_compilers_error_is_shown(source, pagelab):
    (source / "src/backend/main.c").write_text("int main(void) { return no_such_name; }\n")
    said = pagelab("builds", "add", f"source={source}", status=1).stderr
    assert "main.c:1" in said
    assert "no_such_name" in Path(said.split('The whole log is "')[1].split('"')[0]).read_text()
    assert list_builds() == []


def test_missing_tools_are_all_named_before_anything_starts(source, scratch, empty_home, monkeypatch):
    monkeypatch.setenv("PATH", path_without(scratch, "bison", "flex"))
    with pytest.raises(Refused, match="without bison, flex") as refusal:
        ensure_build("4k")
    assert "bison" in refusal.value.hint
    assert not empty_home.exists()


def test_a_build_outlives_its_compiler(source, scratch, monkeypatch):
    build = ensure_build(f"source={source}")
    monkeypatch.setenv("PATH", path_without(scratch, "gcc", "cc", "clang"))
    assert ensure_build(f"source={source}") == build


def test_a_missing_library_is_left_out_and_its_loss_is_named(source, scratch, monkeypatch):
    monkeypatch.setenv("PATH", path_without(scratch, "pkg-config"))
    events = []
    assert "lz4" not in ensure_build(f"source={source}", events.append).features
    assert any("no lz4, so it loses lz4 compression" in getattr(event, "text", "") for event in events)


def test_a_home_with_an_awkward_name(source, scratch, monkeypatch):
    monkeypatch.setenv("PAGELAB_HOME", str(scratch / "Zoë's $HOME"))
    awkward = shutil.copytree(source, scratch / 'a "source" tree')
    assert output_of(f"{ensure_build(f'source={awkward}').bindir}/postgres") == "18.1 8192"


def test_pruning_keeps_the_builds(mirror, empty_home, pagelab):
    mirror.release("18.1")
    build = ensure_build("4k")
    pagelab("builds", "prune")
    assert not (empty_home / "cache/sources").exists()
    mirror.requests.clear()
    assert (ensure_build("4k"), mirror.requests) == (build, [])


def test_a_manifest_from_a_newer_pagelab_is_not_guessed_at(source, pagelab):
    manifest = Path(ensure_build(f"source={source}").directory, "pagelab-build.json")
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 99'))
    assert "newer pagelab" in pagelab("builds", "list", status=2).stderr


def test_pruning_leaves_what_a_running_build_uses(mirror, empty_home, scratch, pagelab):
    mirror.release("17.1")
    ensure_build("pg=17")
    cache = empty_home / "cache"
    unused = [*cache.glob("sources/*17.1*"), *cache.glob("sources/*/"), *cache.glob("logs/*")]
    before = set(cache.glob("*/*"))
    mirror.release("18.1")
    with subprocess.Popen([PAGELAB, "builds", "add", f"pg=18,configure=GATE={scratch}"]) as building:
        try:
            wait_until(lambda: configure_pids(scratch))
            used = set(cache.glob("*/*")) - before
            assert "Left what a running pagelab is using" in pagelab("builds", "prune").stdout
        finally:
            (scratch / "open").touch()
        assert {path.parent.name for path in used} >= {"sources", "logs", "work"}
        assert [path for path in used if path.parent.name != "work" and not path.exists()] == []
        assert (len(unused), [path for path in unused if path.exists()]) == (3, [])
    assert building.returncode == 0
    assert "Left" not in pagelab("builds", "prune").stdout
    assert not (cache / "sources").exists()


def test_pruning_keeps_the_measurements_behind_a_choice_of_size(empty_home, pagelab):
    logs = empty_home / "cache/logs"
    (logs / "auto-1").mkdir(parents=True)
    (logs / "build.log").write_text("x" * 2048)
    assert "Freed 2" in pagelab("builds", "prune").stdout
    assert os.listdir(logs) == ["auto-1"]
