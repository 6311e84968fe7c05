"""Real builds by meson and clang, and of sizes that borrow from each other. Each takes minutes."""

import json
import shutil
from pathlib import Path

import pytest

from pagelab.base.files import file_sha256
from pagelab.base.home import cache_directory
from pagelab.build import Relinking, ensure_install, parse_spec
from pagelab.build.builder import ensure_build
from pagelab.server import Server, create_private_cluster
from support import EXTENSION, output_of

pytestmark = pytest.mark.wide

MESON_WITH_CLANG = "build=meson,cc=clang,assert=on"


@pytest.mark.parametrize("spec", ["8k,build=meson", "4k,build=meson", MESON_WITH_CLANG])
def test_a_meson_build_runs_anywhere_relinks_and_takes_extensions(build, scratch, spec):
    made = build(spec)
    assert made.features == build("8k").features
    assert f"libpq.so.5 => {made.directory}/" in output_of("ldd", f"{made.bindir}/psql")
    assert "-O2" in output_of(f"{made.bindir}/pg_config", "--cflags").split()
    extended = build(f"{spec},extension={EXTENSION}")
    create_private_cluster(Path(made.bindir), scratch / "c")
    relinked = Relinking(extended, scratch / "layout", 1).wait()
    with Server(relinked, scratch / "c") as server, server.connect() as connection:
        connection.execute("CREATE EXTENSION page_size; CREATE EXTENSION dblink")
        assert connection.execute("SELECT page_size()").fetchone() == (made.format.block_size,)
    assert ensure_install(parse_spec(spec)).has_assertions == ("assert" in spec)


def test_a_meson_build_passes_postgresqls_tests(build, pagelab):
    pagelab("builds", "check", build("4k,build=meson").name)


def test_a_comparison_of_meson_builds_is_relinked_and_profiled(pagelab, scratch):
    options = ["--workload", "seq-scan", "--scale", "0.1", "--budget", "1ms", "--profile", "--json"]
    shown = json.loads(pagelab("compare", "8k,build=meson", MESON_WITH_CLANG, *options, cwd=scratch).stdout)
    assert [variant["relinked"] for variant in shown["variants"]] == [True, True]
    assert sum("has assertions on" in warning for warning in shown["warnings"]) == 1
    assert '"src/backend/' in json.dumps(shown["results"])


@pytest.mark.parametrize("system", ["autoconf", "meson"])
def test_a_size_that_borrowed_objects_has_a_clean_builds_programs(build, scratch, monkeypatch, system):
    build("8k")
    sources = Path(cache_directory(), "sources")
    monkeypatch.setenv("PAGELAB_CACHE", "")

    def code_of(program):
        """The debug data may list the types in another order, and the build id covers that too."""
        output_of(
            "objcopy", "--strip-debug", "--remove-section=.note.gnu.build-id", program, scratch / "code"
        )
        return file_sha256(scratch / "code")

    def programs(home, *sizes):
        monkeypatch.setenv("PAGELAB_HOME", str(scratch / home))
        shutil.copytree(sources, scratch / home / "cache/sources", symlinks=True)
        install = Path([ensure_build(f"{size},build={system}") for size in sizes][-1].directory)
        files = [*install.glob("bin/*"), *install.glob("lib/*.so")]
        return {path.name: code_of(path) for path in files}

    assert programs("borrowed", "8k", "4k") == programs("clean", "4k")
