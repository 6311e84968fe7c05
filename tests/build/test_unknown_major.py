"""A release that is newer than the table of majors is built and dispatched, but its pages are not read."""

import hashlib
import shutil

import pytest

from pagelab.build.builder import ensure_build
from pagelab.build.inventory import find_build
from pagelab.build.shims import write_shims
from pagelab.build.sources.providers.apt import DebianArchive
from pagelab.errors import PagelabError
from pagelab.pgdata.majors import NEWEST_MAJOR
from pagelab.server.private_server import create_private_cluster
from support import output_of, rewrite_control

NEXT = NEWEST_MAJOR + 1
CATALOG_VERSION_OFFSET = 12


@pytest.fixture
def cluster(bindir, scratch):
    """A real cluster, relabelled with the major and the catalog version of the mirror's next release."""
    directory = scratch / "c"
    create_private_cluster(bindir("4k"), directory)
    rewrite_control(directory, CATALOG_VERSION_OFFSET, NEXT)
    (directory / "PG_VERSION").write_text(f"{NEXT}\n")
    return directory


def test_it_is_built_and_dispatched_but_never_the_default(cluster, mirror, scratch, pagelab):
    for major in (NEWEST_MAJOR, NEXT):
        mirror.release(f"{major}.1")
    spec = pagelab("exec", "postgres", "-D", cluster, status=2).stderr.split()[-1]
    assert spec == f"pg={NEXT},block=4k"
    pagelab("builds", "add", spec)
    assert pagelab("exec", "postgres", "-D", cluster).stdout == f"{NEXT}.1 4096\n"
    assert ensure_build("4k").major == find_build("4k").major == NEWEST_MAJOR

    shutil.copy("/bin/true", f"{find_build(spec).bindir}/pg_novelty")
    assert scratch / "shims/pg_novelty" in write_shims(scratch / "shims")


def test_commands_that_read_pages_refuse_it_by_name(cluster, empty_home, scratch, pagelab):
    for command in (
        ["inspect", cluster],
        ["convert", cluster, scratch / "new", "--block-size", "8k"],
        ["forecast", "vacuum", cluster, "--relation", "t"],
        ["advise", cluster],
    ):
        assert f"cannot read the files of PostgreSQL {NEXT} " in pagelab(*command, status=2).stderr


def test_apt_finds_it(mirror, scratch, monkeypatch):
    """The real apt reads a repository on disk, in place of the machine's mirror."""
    package, repository = f"postgresql-{NEXT}", scratch / "repository"
    repository.mkdir()
    tarball = mirror.release(f"{NEXT}.1").rename(repository / f"{package}_{NEXT}.1.orig.tar.bz2")
    checksum = hashlib.sha256(tarball.read_bytes()).hexdigest()
    (repository / "Sources").write_text(
        f"Package: {package}\nBinary: {package}\nVersion: {NEXT}.1-1\nDirectory: .\n"
        f"Checksums-Sha256:\n {checksum} {tarball.stat().st_size} {tarball.name}\n"
    )
    line = f"deb-src [trusted=yes] copy:{repository} ./\n"
    monkeypatch.setattr(DebianArchive, "_source_lines", lambda _: [line])
    monkeypatch.setenv("PAGELAB_SOURCES", "apt")
    assert output_of(f"{ensure_build(f'pg={NEXT}').bindir}/postgres") == f"{NEXT}.1 8192"
    with pytest.raises(PagelabError, match=f"does not offer {NEXT + 1}"):
        ensure_build(f"pg={NEXT + 1}")
