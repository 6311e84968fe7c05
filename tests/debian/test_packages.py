"""`builds package`, judged by dpkg, lintian, and a Debian that has nothing else installed."""

import hashlib
import itertools
import json
import re
import shutil
import time
from pathlib import Path

import pytest

from pagelab.base.home import cache_directory
from pagelab.build import read_patches
from pagelab.debian.packages import debian_version
from support import EXTENSION, IS_ROOT, REPOSITORY, copy_build, output_of
from support.moving import unused_port
from support.namespaces import Machine, namespace

PATCH = REPOSITORY / "benchmarks/patches/extra-work.patch"
SOURCES = [Path("/etc/apt/sources.list"), Path("/etc/apt/sources.list.d/debian.sources")]


@pytest.fixture
def own_home(request, monkeypatch):
    """An empty home that shares the cache, where PostgreSQL's source and its licence are."""
    cache = cache_directory()
    home = request.getfixturevalue("empty_home")
    monkeypatch.setenv("PAGELAB_CACHE", cache)
    return home


def small_copy(build, home, name, **changes):
    """A real build with only a few of its files, which is quick to package."""
    copy = copy_build(build, home, name, **changes)
    kept = re.compile(
        r"psql|libpq\.so.*|earthdistance\.so|pg_config(_manual)?\.h|Makefile\.global|pagelab-build.*"
    )
    for path in Path(copy.directory).rglob("*"):
        if not path.is_dir() and not kept.fullmatch(path.name):
            path.unlink()
    return copy


def licensed_extension(scratch):
    source = shutil.copytree(EXTENSION, scratch / "page_size")
    (source / "LICENSE").write_text("Do as you like.\n")
    return source


def package(pagelab, *arguments, **options):
    return json.loads(pagelab("builds", "package", *arguments, "--json", **options).stdout)


def unpacked(file, directory):
    output_of("dpkg-deb", "--extract", file, directory)
    return directory


def test_contents_and_the_same_bytes(build, own_home, scratch, pagelab):
    patch = Path(shutil.copy(PATCH, scratch / "my change.patch"))
    described = [f"{one.name} ({one.digest})" for one in read_patches(str(patch))]
    special = {"spec": f"pg=18,block=4k,patch={patch}", "lineage": "0123456789ab", "patches": described}
    copy = small_copy(build("4k"), own_home, "small", **special)
    shutil.copytree(licensed_extension(scratch), Path(copy.directory, "pagelab-extensions/page_size"))

    made = package(pagelab, "small", "--out", scratch / "one")
    name, (server, development, symbols) = made["package"], made["files"]
    assert (name, made["version"]) == ("postgresql-18-4k-01234567", f"{copy.version}-1")
    depends = output_of("dpkg-deb", "--field", server, "Depends")
    assert "libreadline" in depends
    assert "libpq" not in depends
    assert "python" not in depends
    root = unpacked(server, scratch / "root")
    assert ".debug_info" not in output_of("readelf", "-S", f"{root}{made['bindir']}/psql")
    assert "/.build-id/" in output_of("dpkg-deb", "--contents", symbols)
    [makefile] = unpacked(development, scratch / "dev").rglob("Makefile.global")
    assert "scratch" not in makefile.read_text()

    documents = root / "usr/share/doc" / name
    assert "The Regents of the University of California" in (documents / "copyright").read_text()
    assert (documents / "licences/page_size/LICENSE").read_text() == "Do as you like.\n"
    record = json.loads((documents / "source.json").read_text())
    assert (record["source"], record["abi_tag"]) == (copy.source, "PostgreSQL, 4 kB blocks")
    assert [one["name"] for one in record["extensions"]] == ["page_size"]
    [recorded] = record["patches"]
    assert (documents / recorded["file"]).read_bytes() == PATCH.read_bytes()
    assert recorded["sha256"] == hashlib.sha256(PATCH.read_bytes()).hexdigest()

    # Another time, place, umask, zone and number of cores make no difference.
    copy_build(copy, scratch / "other", "small", built_at=time.time())
    elsewhere = {"PAGELAB_HOME": str(scratch / "other"), "TZ": "Asia/Tokyo", "DEB_BUILD_OPTIONS": "nostrip"}
    again = package(pagelab, "small", "--out", scratch / "two", env=elsewhere, umask=0o077)
    for first, second in zip(made["files"], again["files"], strict=True):
        assert Path(first).read_bytes() == Path(second).read_bytes()

    other = ["--out", scratch / "one", "--maintainer", "Ann <ann@example.org>"]
    assert "higher --revision" in pagelab("builds", "package", "small", *other, status=2).stderr
    assert Path(server).read_bytes() == Path(again["files"][0]).read_bytes()
    patch.write_text(patch.read_text().replace("+", "+ "))
    assert "have changed or are gone" in pagelab("builds", "package", "small", *other, status=2).stderr


def test_two_packages_share_no_file_even_where_their_programs_are_the_same(build, own_home, scratch, pagelab):
    real = build("4k")
    sizes = real.format._replace(wal_block_size=16384, segment_bytes=2 << 30)
    small_copy(real, own_home, "one", cpu="x86-64-v2")
    small_copy(real, own_home, "two", format=sizes, lineage="special")
    one = package(pagelab, "one", "--out", scratch)
    two = package(pagelab, "two", "--out", scratch, "--name=shop", "--revision=2+deb12")
    assert one["package"] == "postgresql-18-4k-x86-64-v2"
    assert (two["package"], two["version"]) == (
        "postgresql-18-4k-wal16k-segment2gb-shop",
        f"{real.version}-2+deb12",
    )
    listed = "\n".join(output_of("dpkg-deb", "--contents", file) for file in one["files"] + two["files"])
    files = [line.split()[5] for line in listed.splitlines() if not line.startswith("d")]
    assert len(files) == len(set(files))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["stock=17"], "cannot be packaged"),
        (["bindir=/usr/lib/postgresql/15/bin"], "not a build that pagelab keeps"),
        (["2k", "--name=My_Build"], "--name"),
        (["2k", "--name=dev"], "--name"),
        (["2k", "--revision=1-2"], "--revision"),
        (["2k", "--maintainer=nobody"], "--maintainer"),
    ],
)
def test_bad_input_is_refused_before_anything_is_built(empty_home, scratch, pagelab, arguments, error):
    assert error in pagelab("builds", "package", *arguments, "--out", scratch / "out", status=2).stderr
    assert not (scratch / "out").exists()


def test_missing_tools_are_named(empty_home, scratch, pagelab):
    done = pagelab("builds", "package", "2k", "--out", scratch, env={"PATH": str(scratch)}, status=2)
    assert "apt-get install dpkg-dev debhelper" in done.stderr


def test_dpkg_sorts_the_versions_as_postgresql_does():
    versions = map(debian_version, ["19devel", "19beta1", "19beta2", "19rc1", "19.0", "19.2", "19.10"])
    for older, newer in itertools.pairwise(versions):
        output_of("dpkg", "--compare-versions", f"{older}-9", "lt", f"{newer}-1")


@pytest.fixture
def clean_root(scratch):
    if not IS_ROOT:
        pytest.skip("needs root")
    root, release = scratch / "root", output_of("sh", "-c", ". /etc/os-release; echo $VERSION_CODENAME")
    sources = [path for path in SOURCES if path.exists()]
    quick = ["--dpkgopt=force-unsafe-io", '--aptopt=Acquire::Check-Valid-Until "false"']
    output_of("mmdebstrap", "--variant=apt", "--skip=cleanup/apt/lists", *quick, release, root, *sources)
    (scratch / "debs").mkdir()
    # Its servers end with its process namespace.
    setup = 'mount -t proc proc "$1/root/proc"; mount -t tmpfs none "$1/root/dev/shm"'
    setup += '; mount --bind "$1/debs" "$1/root/mnt"'
    with namespace(setup, scratch, "--pid", "--fork", "--kill-child") as pid:
        enter = ["nsenter", f"--mount=/proc/{pid}/ns/mnt", f"--pid=/proc/{pid}/ns/pid_for_children"]
        environment = ["env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "DEBIAN_FRONTEND=noninteractive"]
        yield Machine([*enter, "chroot", root, *environment])


@pytest.mark.wide
def test_the_life_of_a_package_in_a_clean_root(build, own_home, scratch, pagelab, clean_root):
    machine, real = clean_root, build("4k,pg=15")

    def apt(*arguments, **options):
        return machine.run("apt-get", "--yes", "--no-install-recommends", *arguments, **options)

    def packaged(name):
        files = package(pagelab, name, "--out", scratch / "debs")["files"]
        return [f"/mnt/{Path(file).name}" for file in files]

    def data_fingerprint():
        places = "/var/lib/postgresql/15/small /etc/postgresql/15/small"
        return machine.run("sh", "-c", f"find {places} -type f | sort | xargs cksum | cksum")

    # The newer minor release is the same code under a higher number, with an extension added.
    copy_build(real, own_home, "old")
    copy_build(build("8k,pg=15"), own_home, "eight")
    copy_build(real, own_home, "new", minor=real.minor + 1, version=f"15.{real.minor + 1}")
    small_copy(
        real, own_home, "unfit", minor=0, version="15.99", format=real.format._replace(catalog_version=1)
    )
    pagelab("extension", "install", licensed_extension(scratch), "new")
    old, new, eight, unfit = map(packaged, ("old", "new", "eight", "unfit"))
    output_of("lintian", "--fail-on=error", *(scratch / "debs" / Path(file).name for file in new))

    apt("install", old[0])
    assert "python" not in machine.run("dpkg-query", "--show")
    assert machine.statuses() == {}
    machine.run("pg_createcluster-15-4k", "small", "-p", unused_port(), "--start", "--", "--data-checksums")
    machine.run("pg_createcluster-15-4k", "idle", "-p", unused_port(), "--start-conf=manual")
    machine.sql(
        "15/small", "CREATE EXTENSION citext; CREATE TABLE t AS SELECT now() AT TIME ZONE 'Asia/Tokyo'"
    )
    row, ours = machine.sql("15/small", "TABLE t"), "/usr/lib/postgresql-4k/15/bin/postgres"
    machine.run("/lib/systemd/system-generators/postgresql-generator", "/tmp")
    assert "postgresql@15-small.service" in machine.run("ls", "/tmp/postgresql.service.wants")

    # Debian's own packages and another size come beside it.
    apt("install", "postgresql-15", *old, *eight)
    machine.run("dpkg", "--verify", "postgresql-15", "postgresql-client-15", "postgresql-common")
    machine.run("pg_createcluster", 15, "main", "-p", unused_port(), "--start")
    machine.run("pg_createcluster-15-8k", "eight", "-p", unused_port(), "--start")
    machine.run("pg_ctlcluster", "15/small", "restart")
    servers = {
        "15/main": "/usr/lib/postgresql/15/bin/postgres",
        "15/small": ours,
        "15/eight": "/usr/lib/postgresql-8k/15/bin/postgres",
    }
    assert {cluster: machine.server_program(cluster) for cluster in servers} == servers

    def start_times():
        return {cluster: machine.sql(cluster, "SELECT pg_postmaster_start_time()") for cluster in servers}

    before = start_times()
    apt("install", *new)
    assert machine.run("dpkg-query", "-Wf", "${Version}", "postgresql-15-4k") == f"15.{real.minor + 1}-1"
    assert [cluster for cluster, at in start_times().items() if at != before[cluster]] == ["15/small"]
    assert (machine.server_program("15/small"), machine.statuses()["15/idle"]) == (ours, "down")
    assert machine.sql("15/small", "CREATE EXTENSION page_size; SELECT page_size()").endswith("4096")

    before = start_times()
    assert "cannot run the clusters" in machine.run("dpkg", "--install", unfit[0], status=1)
    machine.run(
        "sh", "-c", "printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d"
    )
    machine.run("dpkg", "--install", new[0])
    machine.run("rm", "/usr/sbin/policy-rc.d")
    assert start_times() == before

    # Without Debian's packages, the links stand in again, but not for the stock cluster.
    for cluster in servers:  # Debian's package does that only where an init system runs.
        machine.run("pg_ctlcluster", cluster, "stop")
    apt("remove", "postgresql-15", "postgresql-client-15")
    machine.run("pg_ctlcluster", "15/small", "start")
    assert "names no other PostgreSQL" in machine.run("pg_ctlcluster", "15/main", "start", status=1)

    apt("remove", "postgresql-15-4k")
    assert machine.statuses()["15/small"] == "down"
    assert "is missing" in machine.run("pg_ctlcluster", "15/small", "start", status=1)
    machine.run("pg_ctlcluster", "15/eight", "start")
    kept = data_fingerprint()
    machine.run("dpkg", "--purge", "postgresql-15-4k")  # apt forgets a removed package that left no file.
    apt("purge", "postgresql-15-8k")
    assert machine.run("sh", "-c", "find /usr/lib/postgresql* -path '*/bin/*' 2>/dev/null; true") == ""
    assert machine.statuses()["15/small"] == "down,binaries_missing"
    apt("install", new[0])
    assert data_fingerprint() == kept
    machine.run("pg_ctlcluster", "15/small", "start")
    assert machine.sql("15/small", "TABLE t") == row
