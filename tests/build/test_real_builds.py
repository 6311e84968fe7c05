import json
import shutil
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from pagelab.base.in_use import holding
from pagelab.build.builder import ensure_build
from pagelab.build.extensions.installing import inherit_extensions, install_extension
from pagelab.build.installs import ensure_install
from pagelab.build.inventory import find_build
from pagelab.build.layouts.objects import objects_directory
from pagelab.build.layouts.relink import Relinking
from pagelab.build.spec import parse_spec
from pagelab.registry.builds import list_builds
from pagelab.server.private_server import Server, create_private_cluster
from support import EXTENSION, PAGELAB, REPOSITORY, copy_build, output_of, wait_until


def ask(bindir, directory, *statements):
    create_private_cluster(Path(bindir), directory)
    with Server(Path(bindir), directory) as server, server.connect() as connection:
        for statement in statements:
            cursor = connection.execute(statement)
        return cursor.fetchone()[0]


@pytest.mark.parametrize(
    ("spec", "size"),
    [
        ("4k", 4096),
        ("8k", 8192),
        pytest.param("1k", 1024, marks=pytest.mark.wide),
        pytest.param("32k", 32768, marks=pytest.mark.wide),
        pytest.param("4k,pg=15", 4096, marks=pytest.mark.wide),
        pytest.param("4k,pg=17", 4096, marks=pytest.mark.wide),
    ],
)
def test_a_build_has_its_size_and_what_a_distributions_cluster_needs(build, scratch, spec, size):
    uses = {
        "ICU": """SELECT 'a' < 'B' COLLATE "en-x-icu" """,
        "lz4": "CREATE TABLE t (v text COMPRESSION lz4)",
        "zstd": "SET wal_compression = zstd",
        "OpenSSL": "CREATE EXTENSION pgcrypto",
        "libxml": "SELECT xpath('/a', '<a/>')",
        "uuid": 'CREATE EXTENSION "uuid-ossp"',
    }
    made = build(spec)
    always = ["CREATE EXTENSION amcheck", "CREATE EXTENSION postgres_fdw", "SET timezone = 'Asia/Tokyo'"]
    claimed = [statement for feature, statement in uses.items() if feature in made.features]
    assert ask(made.bindir, scratch / "c", *always, *claimed, "SHOW block_size") == str(size)
    assert ".debug_info" in output_of("readelf", "-S", f"{made.bindir}/postgres")


def test_a_relinked_server_is_the_same_code_in_another_order(build, scratch):
    made = build("4k")
    bindirs = [Relinking(made, scratch / str(seed), seed).wait() for seed in (1, 2)]
    symbols = [
        output_of("nm", "--defined-only", "-g", bindir / "postgres").split()[2::3] for bindir in bindirs
    ]
    addresses = [output_of("nm", "-n", "-g", bindir / "postgres") for bindir in bindirs]
    assert symbols[0] == symbols[1]
    assert addresses[0] != addresses[1]
    create_private_cluster(Path(made.bindir), scratch / "c")
    with Server(bindirs[0], scratch / "c") as server, server.connect() as connection:
        connection.execute("CREATE EXTENSION pageinspect")


def test_an_installed_copy_needs_nothing_of_pagelabs(home, scratch, pagelab):
    prefix = scratch / "pg 4k"
    pagelab("builds", "install", "4k", "--prefix", prefix)
    shutil.rmtree(home)
    for client in ("bin/psql", "lib/libpqwalreceiver.so", "lib/dblink.so"):
        assert f"libpq.so.5 => {prefix}/" in output_of("ldd", prefix / client)
    assert ask(prefix / "bin", scratch / "c", "CREATE EXTENSION dblink", "SHOW block_size") == "4096"


def test_install_overwrites_nothing(home, scratch, pagelab):
    assert "not empty" in pagelab("builds", "install", "4k", "--prefix", scratch, status=2).stderr


def test_remove_refuses_a_build_until_its_cluster_can_do_without(home, build, scratch, pagelab):
    pagelab("initdb", scratch / "c", "--block-size", "4k", "-N")
    assert str(scratch / "c") in pagelab("builds", "remove", "4k", status=2).stderr
    listed = json.loads(pagelab("builds", "list", "--json").stdout)["builds"]
    assert {item["block_size"]: item["needed_by"] for item in listed} == {
        4096: [str(scratch / "c")],
        8192: [],
    }

    newer = copy_build(build("4k"), home, "newer", minor=99)
    assert "several builds" in pagelab("builds", "remove", "4k", status=2).stderr
    with Server(Path(newer.bindir), scratch / "c"):
        assert "in use" in pagelab("builds", "remove", "newer", status=2).stderr
    pagelab("builds", "remove", build("4k").name)
    assert pagelab("builds", "path", "4k").stdout.strip() == newer.bindir
    shutil.rmtree(scratch / "c")
    pagelab("builds", "remove", "4k")
    assert "pagelab builds add 4k" in pagelab("builds", "path", "4k", status=2).stderr


@pytest.fixture
def objects(build):
    """Those of the real 8k build. Ask for them before a fixture changes the home."""
    return objects_directory(build("8k").objects)


def test_a_running_comparison_keeps_its_build_objects_and_data(objects, home, scratch, pagelab):
    cache = home / "cache"
    shutil.copytree(objects, cache / "objects" / objects.name)
    for unused in ("objects/unused", "data/unused"):
        (cache / unused).mkdir(parents=True)
    (scratch / "gate").mkdir()
    (scratch / "gate").chmod(0o777)
    (scratch / "wait.sql").write_text(
        "DO $$ BEGIN COPY (SELECT LIMIT 0) TO PROGRAM "
        f"'cd {scratch}/gate; touch started; until [ -e open ]; do sleep 0.05; done'; END $$;"
        "SELECT current_setting('random_page_cost')::float AS cost"
    )
    command = ["compare", "8k", "set.random_page_cost=5", "--workload", "wait.sql", "--metric", "cost"]
    with subprocess.Popen(
        [PAGELAB, *command, "--rounds", "3", "--json"], cwd=scratch, stdout=subprocess.PIPE
    ) as comparing:
        try:
            wait_until((scratch / "gate/started").exists, 180)
            used = {path for path in cache.glob("*/*") if path.name != "unused"}
            pagelab("builds", "prune")
            assert {path.parent.name for path in used} >= {"objects", "data"}
            assert set(cache.glob("*/*")) == used
            assert "is in use" in pagelab("builds", "remove", "8k", status=2).stderr
        finally:
            (scratch / "gate/open").touch()
        [result] = json.loads(comparing.communicate()[0])["results"]
    assert (result["rounds"], round(result["change_percent"])) == (3, 25)


def test_a_build_that_is_held_between_its_servers_is_not_removed(home, pagelab):
    with holding():
        ensure_install(parse_spec("4k"))
        assert "Another pagelab is working" in pagelab("builds", "remove", "4k", status=2).stderr
    pagelab("builds", "remove", "4k")


def test_each_build_gets_its_own_extension_and_refuses_the_others(home, scratch, pagelab):
    source = shutil.copytree(EXTENSION, scratch / "page_size")
    output_of("make", f"PG_CONFIG={find_build('8k').bindir}/pg_config", cwd=source)  # Leaves stale objects.
    pagelab("extension", "install", source)
    for spec, other, size in (("4k", "8k", 4096), ("8k", "4k", 8192)):
        bindir = find_build(spec).bindir
        assert ask(bindir, scratch / spec, "CREATE EXTENSION page_size", "SELECT page_size()") == size
        with (
            Server(Path(bindir), scratch / spec) as server,
            pytest.raises(psycopg.Error, match="ABI mismatch"),
        ):
            server.connect().execute(f"LOAD '{find_build(other).directory}/lib/page_size.so'")


def test_an_extension_that_fails_for_one_build_changes_none(home, scratch, pagelab):
    source = shutil.copytree(EXTENSION, scratch / "page_size")
    with (source / "page_size.c").open("a") as file:
        file.write("#if BLCKSZ != 8192\n#error only for 8k\n#endif\n")
    assert "only for 8k" in pagelab("extension", "install", source, status=1).stderr
    assert list(home.glob("builds/*/lib/page_size.so")) == []


def test_a_new_minor_inherits_extensions_even_in_an_awkward_home(build, scratch, monkeypatch):
    home = scratch / "Zoë's home"
    monkeypatch.setenv("PAGELAB_HOME", str(home))
    install_extension(EXTENSION, [copy_build(build("4k"), home)])
    newer = copy_build(build("4k"), home, "newer", minor=99)
    inherit_extensions(newer)
    assert ask(newer.bindir, scratch / "c", "CREATE EXTENSION page_size", "SELECT page_size()") == 4096


def test_an_extension_in_a_spec_leaves_the_plain_build_alone(home):
    extended = ensure_build(f"4k,extension={EXTENSION}")
    assert [build for build in list_builds() if build.extensions] == [extended]
    assert not extended.is_plain
    assert find_build(f"4k,extension={EXTENSION}") == extended


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_the_main_job(home, scratch, kind):
    output_of(sys.executable, "-m", "venv", scratch / "venv")
    pip = [scratch / "venv/bin/python", "-m", "pip"]
    package = f"git+file://{REPOSITORY}"
    if kind == "wheel":
        output_of(*pip, "wheel", "--no-deps", "-w", scratch, REPOSITORY)
        [package] = scratch.glob("*.whl")
    output_of(*pip, "install", "--no-compile", package)
    command = [
        scratch / "venv/bin/pagelab",
        "initdb",
        scratch / "c",
        "--block-size",
        "4k",
        "--start",
        "--json",
    ]
    commands = json.loads(output_of(*command, cwd="/"))["commands"]
    assert output_of("sh", "-c", commands["connect"] + " -XAtc 'SHOW block_size'") == "4096"
    output_of("sh", "-c", commands["stop"])
    assert "seq-scan" in output_of(scratch / "venv/bin/pagelab", "workloads", cwd="/")
