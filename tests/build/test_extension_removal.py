"""Listing and removing extensions, with real clusters that use them."""

import json
import shutil
from pathlib import Path

import pytest

from pagelab import Refused, install_extension, list_extensions, remove_extension
from pagelab.build.builder import ensure_build
from pagelab.build.extensions.installing import inherit_extensions
from pagelab.build.inventory import find_build
from pagelab.registry.clusters import remember_cluster
from pagelab.server.private_server import Server, create_private_cluster
from support import EXTENSION, copy_build, output_of
from support.extensions import files_of, share_kernels, write_extension


@pytest.fixture(autouse=True)
def _kernels(home):
    share_kernels(home)


def test_removal_leaves_each_build_as_it_was_and_nothing_to_inherit(home, build, scratch, pagelab):
    older, other = find_build("4k"), find_build("8k")
    newer = copy_build(build("4k"), home, "newer", minor=99)
    before = files_of(older), files_of(newer)
    install_extension(write_extension(scratch / "v1"), [older, other])
    install_extension(write_extension(scratch / "v2", version="2.0"), [older])
    listed = json.loads(pagelab("extension", "list", "--json").stdout)["extensions"]
    assert {(one["build"], one["name"], one["version"]) for one in listed} == {
        (older.name, "v2", "2.0"),
        ("newer", "v2", "2.0"),
        (other.name, "v1", "1.0"),
    }
    assert Path(older.directory, "share/extension/page_size--1.0.sql").exists()
    assert pagelab("extension", "remove", "page_size", "newer").stdout.count("Removed v2") == 2
    assert (files_of(older), files_of(newer)) == before
    assert [one.build for one in list_extensions()] == [other.name]
    assert 'Did you mean "v1"' in pagelab("extension", "remove", "v11", status=2).stderr


def test_a_module_of_contrib_comes_back(home, scratch, pagelab):
    build = find_build("4k")
    before = files_of(build)
    first, second = (
        pagelab("extension", "install", write_extension(scratch / version, "citext", version), "4k").stderr
        for version in ("8.0", "9.0")
    )
    assert "replaces PostgreSQL's own lib/citext.so" in " ".join(first.split())
    assert "replaces" not in second
    assert files_of(build)["lib/citext.so"] != before["lib/citext.so"]
    remove_extension("citext")
    assert files_of(build) == before


def test_it_names_the_clusters_that_use_it_whether_they_run_or_not(home, scratch, pagelab):
    build, data = find_build("4k"), scratch / "c"
    install_extension(EXTENSION, [build])
    create_private_cluster(Path(build.bindir), data, superuser="ad min")

    def refusal():
        with pytest.raises(Refused, match="may still be needed") as caught:
            remove_extension("page_size")
        return caught.value.detail.removeprefix(f'Cluster "{data}" uses it, in ')

    server = Server(Path(build.bindir), data, superuser="ad min")
    with server, server.connect() as connection:  # It is found by its process, and has written nothing yet.
        connection.execute('CREATE DATABASE "Zoë\'s shop"')
        with server.connect("Zoë's shop") as shop:
            shop.execute("CREATE EXTENSION page_size")
        assert refusal() == 'database "Zoë\'s shop".'
    remember_cluster(str(data))
    assert refusal() == 'database "Zoë\'s shop".'
    with server, server.connect() as connection:
        connection.execute('DROP DATABASE "Zoë\'s shop"')
        connection.execute("ALTER DATABASE template1 SET session_preload_libraries = '$libdir/page_size'")
        connection.execute("CREATE FUNCTION f() RETURNS int LANGUAGE c AS 'page_size', 'page_size'")
        connection.execute("ALTER SYSTEM SET shared_preload_libraries = auto_explain, page_size")
        assert refusal() == (
            everything := 'database "postgres", session_preload_libraries, shared_preload_libraries.'
        )
    assert refusal() == everything
    with server, server.connect() as connection:
        connection.execute("ALTER DATABASE template1 RESET ALL; DROP FUNCTION f")
        connection.execute("ALTER SYSTEM RESET ALL")
        server.stop(immediate=True)
    assert "not known" in refusal()
    assert "not shut down cleanly" in refusal()
    with server:
        assert [one.name for one in remove_extension("page_size")] == [EXTENSION.name]


def test_a_dictionary_keeps_the_extension_that_has_its_words(home, scratch):
    build, source = find_build("4k"), write_extension(scratch / "words")
    (source / "mine.stop").write_text("very\n")
    (source / "Makefile").write_text("DATA_TSEARCH = mine.stop\n" + (source / "Makefile").read_text())
    install_extension(source, [build])
    create_private_cluster(Path(build.bindir), data := scratch / "c")
    remember_cluster(str(data))
    with Server(Path(build.bindir), data) as server, server.connect() as connection:
        connection.execute("CREATE TEXT SEARCH DICTIONARY mine (TEMPLATE = simple, STOPWORDS = mine)")
        with pytest.raises(Refused, match="may still be needed"):
            remove_extension("words")
    with pytest.raises(Refused, match="may still be needed"):
        remove_extension("words")


def test_force_removes_it_from_under_a_slot(home, scratch, pagelab):
    build, source = find_build("4k"), write_extension(scratch / "plugin", "test_decoding")
    (source / "test_decoding.c").write_text(
        '#include "postgres.h"\n#include "fmgr.h"\n#include "replication/output_plugin.h"\nPG_MODULE_MAGIC;\n'
        "static void nothing(void) {}\nvoid _PG_output_plugin_init(OutputPluginCallbacks *c)\n"
        "{ c->begin_cb = (void *) nothing; c->change_cb = (void *) nothing;"
        " c->commit_cb = (void *) nothing; }\n"
    )
    Path(build.directory, "lib/test_decoding.so").unlink()
    install_extension(source, [build])
    create_private_cluster(Path(build.bindir), data := scratch / "c")
    remember_cluster(str(data))
    with Server(Path(build.bindir), data, {"wal_level": "logical"}) as server, server.connect() as connection:
        connection.execute("SELECT pg_create_logical_replication_slot('feed', 'test_decoding')")
    said = f'Cluster "{data}" uses it, in replication slot "feed".'
    assert said in pagelab("extension", "remove", "plugin", status=2).stderr
    assert said in pagelab("extension", "remove", "plugin", "--force").stderr
    assert list_extensions() == []


def test_an_extension_that_a_spec_names_stays(home):
    pinned = ensure_build(f"4k,extension={EXTENSION}")
    with pytest.raises(Refused, match="whose SPEC names it"):
        remove_extension("page_size")
    install_extension(EXTENSION, [find_build("4k")])
    remove_extension("page_size")
    assert [(one.build, one.is_in_spec) for one in list_extensions()] == [(pinned.name, True)]


def test_one_that_the_first_release_installed_is_listed_inherited_and_removed(home, build, scratch):
    """That release ran `make install`, and kept the source with no record."""
    older = find_build("4k")
    before, source = files_of(older), write_extension(scratch / "mine", version="1.5")
    shutil.copytree(source, Path(older.directory, "pagelab-extensions/mine"))
    output_of("make", "install", f"PG_CONFIG={older.bindir}/pg_config", cwd=source)
    inherit_extensions(newer := copy_build(build("4k"), home, "newer", minor=99))
    assert [(one.build, one.name, one.provides) for one in list_extensions()] == [
        (name, "mine", {"page_size": "1.5"}) for name in ("newer", older.name)
    ]
    assert len(remove_extension("page_size")) == 2
    assert files_of(older) == before
    assert files_of(newer).keys() == before.keys()
