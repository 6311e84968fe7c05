"""What a developer does between an edit and a verdict."""

import json
import shutil
from pathlib import Path

import pytest

from pagelab import format_run
from pagelab.base.home import cache_directory
from pagelab.build import Relinking, ensure_install, ensure_objects, find_merge_base, parse_spec
from pagelab.lab.data.storage_digest import storage_digest
from pagelab.lab.study.model import make_study
from pagelab.lab.study.variants import parse_variants
from pagelab.server import Server, create_private_cluster
from support import EXTENSION, output_of

WORKLOAD = """format_version = 1
setup = "CREATE TABLE t AS SELECT {value} AS n FROM generate_series(1, {rows})"
run = "SELECT n FROM t LIMIT 1"
"""


def test_without_a_spec_the_working_tree_is_compared_with_its_merge_base(repository, scratch, pagelab):
    base = repository.commit("On the main line", 50)
    repository.git("switch", "--quiet", "--create", "topic")
    arguments = [
        "compare",
        "--workload",
        scratch / "cost.sql",
        "--metric",
        "cost",
        "--budget",
        "1ms",
        "--json",
    ]
    inside = repository.directory / "src"
    assert "does not differ" in pagelab(*arguments, cwd=inside, status=2).stderr

    repository.commit("Mine", 10)
    repository.git("switch", "--quiet", "main")
    repository.commit("Theirs, later", 30)
    repository.git("switch", "--quiet", "topic")
    (repository.directory / "costs.conf").write_text("random_page_cost = 180\n")
    before = repository.fingerprint()
    shown = json.loads(pagelab(*arguments, "--out", scratch / "run", cwd=inside).stdout)
    [result] = shown["results"]
    assert (result["baseline"], result["variant"], round(result["change_percent"])) == ("base", "patched", 20)
    assert base in shown["variants"][0]["source"]
    assert repository.fingerprint() == before
    assert "pagelab compare 8k" in pagelab("compare", cwd=scratch, status=2).stderr


def test_the_merge_base_is_with_the_line_that_the_branch_left(repository, scratch):
    assert find_merge_base(repository.directory)[1:] == (repository.first, "HEAD")
    repository.git("switch", "--quiet", "--create", "REL_18_STABLE")
    stable = repository.commit("A back-patched fix")
    repository.git("switch", "--quiet", "--create", "topic")
    repository.commit("Mine, pushed")
    repository.git("remote", "add", "fork", str(scratch))
    repository.git("update-ref", "refs/remotes/fork/topic", "HEAD")
    repository.git("branch", "--quiet", "--set-upstream-to=fork/topic")
    repository.commit("Mine, not pushed")
    assert find_merge_base(repository.directory)[1:] == (stable, "REL_18_STABLE")

    repository.git("update-ref", "-m", "update by push", "refs/remotes/fork/renamed", "HEAD")
    repository.git("branch", "--quiet", "--set-upstream-to=fork/renamed")
    assert find_merge_base(repository.directory)[1:] == (stable, "REL_18_STABLE")

    repository.git("switch", "--quiet", "main")
    repository.git("update-ref", "refs/remotes/fork/main", "HEAD")
    repository.commit("Mine, on main")
    assert find_merge_base(repository.directory)[1:] == (repository.first, "fork/main")


def is_reused(run):
    return "loaded before the last edit" in format_run(run, "json")


def test_an_edit_reuses_the_data_unless_it_changes_what_initdb_reads(repository, compare, installed):
    def measure(rows=300_000):
        files = {"q.toml": WORKLOAD.format(rows=rows, value=1)}
        return compare(installed, f"source={repository.directory}", files=files, workloads="q.toml")

    assert not is_reused(measure())
    assert not is_reused(measure(rows=10))
    (repository.directory / "news").write_text("An edit\n")
    assert is_reused(measure())
    assert not is_reused(measure(rows=10))
    (repository.directory / "costs.conf").write_text("random_page_cost = 7\n")
    assert not is_reused(measure())


def test_data_that_an_edit_has_changed_is_not_reused(repository, compare, installed):
    files = {"q.toml": WORKLOAD.format(rows=300_000, value="current_setting('random_page_cost')::int")}
    (repository.directory / "costs.conf").write_text("random_page_cost = 7\n")
    for edit in ("One edit", "Another"):
        (repository.directory / "news").write_text(edit)
        source = f"source={repository.directory}"
        assert not is_reused(compare(installed, source, files=files, workloads="q.toml", ignore_rows=True))


def test_the_storage_digest_changes_with_the_pages_and_with_nothing_else(bindir, scratch):
    def digest(name, setting):
        create_private_cluster(bindir("8k"), scratch / name, ["--set", setting])
        return storage_digest(bindir("8k"), scratch / name)

    plain = digest("plain", "work_mem=4MB")
    assert plain is not None
    assert digest("again", "random_page_cost=1") == plain
    assert digest("pages", "default_toast_compression=lz4") not in (plain, None)
    assert digest("statistics", "default_statistics_target=50") not in (plain, None)


@pytest.mark.parametrize(
    ("variants", "with_meson"),
    [
        (["8k", "4k,build=meson"], [True, True]),
        (["8k", "meson=-Dllvm=enabled"], [True, True]),
        (["8k", "8k,build=meson"], [False, True]),
        (["build=autoconf", "4k,build=meson"], [False, True]),
        (["pg=15", "configure=--with-pam", "4k,build=meson"], [False, False, True]),
    ],
)
def test_both_sides_use_one_build_system_unless_told_otherwise(variants, with_meson):
    specs = parse_variants(make_study({"variants": variants}), None)
    assert [spec.uses_meson for spec in specs.values()] == with_meson


def test_an_extensions_library_gets_another_layout_in_each_round(build, scratch, request):
    objects = Path(cache_directory(), "objects", build("8k").objects)
    home = request.getfixturevalue("home")
    shutil.copytree(objects, home / "cache/objects" / objects.name)
    spec = parse_spec(f"8k,extension={EXTENSION}")
    install = ensure_install(spec)
    assert ensure_objects(install.build, spec)
    places = set()
    for seed in range(4):
        relinked = Relinking(install.build, scratch / "layout", seed).wait()
        symbols = output_of("nm", "-D", relinked.parent / "lib/page_size.so").splitlines()
        places |= {line.split()[0] for line in symbols if line.endswith(" page_size")}
    assert len(places) == 4
    create_private_cluster(install.bindir, scratch / "c")
    with Server(relinked, scratch / "c") as server, server.connect() as connection:
        connection.execute("CREATE EXTENSION page_size")
        query = "SELECT page_size(), pg_read_file('/proc/self/maps')"
        size, mapped = connection.execute(query).fetchone()
    assert (size, f"{scratch}/layout/lib/page_size.so" in mapped) == (8192, True)
