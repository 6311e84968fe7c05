"""Extensions from each kind of source and with each build system, as a real server loads them."""

import json
import shutil
from pathlib import Path

import pytest

from pagelab import PagelabError, Refused, install_extension, list_extensions
from pagelab.base.files import file_sha256
from pagelab.build.extensions.installing import inherit_extensions
from pagelab.build.inventory import find_build
from pagelab.build.sources.providers.apt import parse_packages
from pagelab.build.sources.providers.apt_extensions import choose_packages
from pagelab.server.private_server import Server, create_private_cluster
from support import copy_build, output_of
from support.extensions import files_of, serving_pgxn, write_extension

CONFIGURE = """#!/bin/sh
for word; do case $word in --with-pgconfig=*) config=${word#*=} ;; --extra=*) extra=${word#*=} ;; esac; done
{ echo "PG_CPPFLAGS = -DEXTRA=$extra"; sed "s|\\$(PG_CONFIG)|$config|" Makefile.in; } >Makefile
"""
MESON = """project('page_size', 'c')
pg_config = find_program('pg_config')
directories = {}
foreach name : ['includedir-server', 'pkglibdir', 'sharedir']
  directories += {name: run_command(pg_config, '--' + name, check: true).stdout().strip()}
endforeach
shared_module('page_size', 'page_size.c', name_prefix: '',
  install: true, install_dir: directories['pkglibdir'],
  c_args: ['-I' + directories['includedir-server'], '-march=native', '-DEXTRA=' + get_option('extra')])
install_data('page_size.control', 'page_size--1.0.sql', install_dir: directories['sharedir'] / 'extension')
"""
CMAKE = """cmake_minimum_required(VERSION 3.15)
project(page_size C)
find_program(PG_CONFIG pg_config)
foreach(name includedir-server pkglibdir sharedir)
  execute_process(COMMAND ${PG_CONFIG} --${name} OUTPUT_VARIABLE ${name} OUTPUT_STRIP_TRAILING_WHITESPACE)
endforeach()
add_library(page_size MODULE page_size.c)
set_target_properties(page_size PROPERTIES PREFIX "")
target_compile_options(page_size PRIVATE -I${includedir-server} -march=native -DEXTRA=${EXTRA})
install(TARGETS page_size DESTINATION ${pkglibdir})
install(FILES page_size.control page_size--1.0.sql DESTINATION ${sharedir}/extension)
"""
AT_THE_BASELINE = (
    "#if defined __SSE4_2__ || defined __ARM_FEATURE_ATOMICS\n#error above the baseline\n#endif\n"
)


@pytest.fixture
def pgxn(home, scratch, monkeypatch):
    with serving_pgxn(scratch / "pgxn", monkeypatch) as served:
        yield served


@pytest.fixture(scope="module")
def answer(bindir, module_scratch):
    create_private_cluster(bindir("4k"), module_scratch / "c")

    def ask(build, name="page_size"):
        with (
            Server(Path(build.bindir), module_scratch / "c") as server,
            server.connect() as connection,
            connection.transaction(force_rollback=True),
        ):
            connection.execute(f"CREATE EXTENSION {name}")
            return connection.execute(f"SELECT {name}()").fetchone()[0]

    return ask


def test_pgxn_gives_the_newest_stable_release_by_either_name(pgxn, pagelab, answer):
    pgxn.release("pg_Sizes", "1.0.0", "sizes", answer=1)
    pgxn.release("pg_Sizes", "1.1.0", "sizes", answer=2)
    pgxn.release("pg_Sizes", "2.0.0-b1", "sizes", "testing", answer=3)
    done = json.loads(pagelab("extension", "install", "sizes", "pg_sizes", "4k", "--json").stdout)
    [installed] = done["extensions"]
    assert (installed["name"], installed["version"]) == ("pg_Sizes", "1.1.0")
    assert installed["provides"] == {"sizes": "1.1.0"}
    build = find_build("4k")
    assert answer(build, "sizes") == 2
    install_extension("pgxn:pg_sizes@1.0.0", [build])
    assert answer(build, "sizes") == 1
    assert "sizes 1.0.0" in pagelab("extension", "list").stdout


def test_a_name_that_cannot_be_had_says_why_and_installs_none_of_the_others(pgxn, monkeypatch):
    build = find_build("4k")
    before = files_of(build)
    pgxn.release("good", "1.0.0", "good")
    pgxn.release("altered", "1.0.0", "altered").write_bytes(b"other")
    (pgxn.directory / "dist/portal.json").write_text("<html>Sign in</html>")
    reasons = {
        "absent": "PGXN: it has none",
        "good@2.0": "it has only 1.0.0",
        "altered": "has the checksum",
        "portal": "does not answer as PGXN does",
    }
    for name, reason in reasons.items():
        with pytest.raises(PagelabError, match=reason):
            install_extension(["good", name], [build])
    monkeypatch.setenv("PAGELAB_SOURCES", "download")
    with pytest.raises(PagelabError, match="names neither apt nor pgxn"):
        install_extension("good", [build])
    assert files_of(build) == before


def test_a_url_needs_its_checksum(pgxn, scratch, answer):
    write_extension(scratch / "sizes-1.0")
    output_of("tar", "-czf", archive := pgxn.directory / "v1.0.tar.gz", "sizes-1.0", cwd=scratch)
    build, url, checksum = find_build("4k"), f"{pgxn.url}/v1.0.tar.gz?token=secret", file_sha256(archive)
    page = f"{pgxn.url}/index.json#sha256={file_sha256(pgxn.directory / 'index.json')}"
    for text, said in (
        (url, f"add it to the URL: #sha256={checksum}"),
        (f"{url}#sha256={'0' * 64}", f"has the checksum {checksum}"),
        (f"{url}#sha256=abc", "not a SHA-256"),
        (page, "cannot unpack"),
        (f"{pgxn.url}/absent.zip#sha256={checksum}", "not found"),
        (f"{pgxn.url}/project.git", "needs a revision"),
        (f"{scratch}/absent", "there is no source"),
        (str(pgxn.directory), "has no Makefile"),
    ):
        with pytest.raises(PagelabError, match=said):
            install_extension(text, [build])
    install_extension(f"{url}#sha256={checksum.upper()}", [build])
    [installed] = list_extensions()
    assert (installed.name, installed.origin) == ("sizes", f"{pgxn.url}/v1.0.tar.gz, SHA-256 {checksum}")
    assert answer(build) == 4096


def test_a_git_revision_is_built_and_not_the_working_tree(pgxn, scratch, answer):
    repository, build = write_extension(scratch / "sizes.git", answer=1), find_build("4k")
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "First"], ["tag", "v1"]):
        output_of(*git, *arguments)
    (repository / "page_size.c").write_text("#error not committed")
    with pytest.raises(Refused, match='cannot get revision "v2"'):
        install_extension(f"file://{repository}@v2", [build])
    install_extension(f"file://{repository}@v1", [build])
    [installed] = list_extensions()
    assert installed.name == "sizes"
    assert installed.origin == f"file://{repository}, commit {output_of(*git, 'rev-parse', 'HEAD')}"
    assert answer(build) == 1


@pytest.mark.parametrize(
    ("files", "option"),
    [
        ({"configure": CONFIGURE}, "--extra=7"),
        ({"meson.build": MESON, "meson_options.txt": "option('extra', type: 'string')"}, "-Dextra=7"),
        ({"CMakeLists.txt": CMAKE, "Makefile": "all:\n\tfalse"}, "-DEXTRA=7"),
    ],
    ids=["configure", "meson", "cmake"],
)
def test_a_build_system_gets_its_options_and_so_does_a_later_minor(
    home, build, scratch, pagelab, answer, files, option
):
    source = write_extension(scratch / "x", answer="BLCKSZ + EXTRA")
    (source / "Makefile").rename(source / "Makefile.in")
    (source / "page_size.c").write_text(AT_THE_BASELINE + (source / "page_size.c").read_text())
    for name, text in files.items():
        (source / name).write_text(text)
    pagelab("extension", "install", source, "4k", "--option", option)
    assert answer(find_build("4k")) == 4096 + 7
    shutil.rmtree(source)
    inherit_extensions(newer := copy_build(build("4k"), home, "newer", minor=99))
    assert answer(newer) == 4096 + 7


def test_what_would_not_work_is_refused(home, scratch):
    build, source = find_build("4k"), write_extension(scratch / "x")
    for options, said in ((["--prefix=/usr"], "cannot be given"), (["--with-x"], "no configure script")):
        with pytest.raises(Refused, match=said):
            install_extension(source, [build], options=options)
    with pytest.raises(Refused, match="not compiled against the headers"):
        install_extension(source, [build], [f"PG_CPPFLAGS=-I{find_build('8k').directory}/include/server"])
    (source / "Makefile").write_text("all:\ninstall:\n\tinstall -D Makefile $(DESTDIR)/elsewhere/file\n")
    with pytest.raises(Refused, match='wants to install "/elsewhere/file"'):
        install_extension(source, [build])
    (source / "Makefile").unlink()
    (source / "Cargo.toml").write_text('[dependencies]\npgrx = "0.12"\n')
    with pytest.raises(Refused, match="pgrx/unsafe-postgres"):
        install_extension(source, [build])
    assert list_extensions() == []


@pytest.mark.parametrize(
    ("name", "major", "expected"),
    [
        ("vector", 18, ["0.10.1", "0.8.0"]),
        ("pgvector", 17, ["0.8.0", "0.10.1"]),
        ("pgvector", 16, ["0.10.1", "0.8.0"]),
        ("pg_cron", 15, ["1.4.2"]),
        ("cron", 15, ["1.4.2"]),
        ("pgaudit", 15, ["1.7.0"]),
        ("pgaudit", 16, []),
        ("postgis", 18, ["3.6.4"]),
        ("postgresql-18", 18, []),
        ("bash", 18, []),
    ],
)
def test_debians_packages_are_found_by_any_name_and_suit_the_major(name, major, expected):
    listed = [
        ("pgvector", "0.8.0-1", "postgresql-17-pgvector"),
        ("pgvector", "0.10.1-1", "postgresql-18-pgvector"),
        ("pg-cron", "1.4.2-2", "postgresql-15-cron"),
        ("pg-cron", "1.4.2-2+deb12u1", "postgresql-15-cron"),
        ("pgaudit-1.7", "1.7.0-2", "postgresql-15-pgaudit"),
        ("pgaudit-18", "18.0-3", "postgresql-18-pgaudit"),
        ("postgis", "1:3.6.4+dfsg-2", "postgis,\n postgresql-18-postgis-3"),
        ("postgresql-18", "18.6-1", "postgresql-18, postgresql-18-jit"),
        ("bash", "5.2-1", "bash"),
        ("cron", "3.0-1", "cron"),
    ]
    index = "\n\n".join(
        f"Package: {package}\nBinary: {binaries}\nVersion: {version}\nChecksums-Sha256:\n"
        f" {'0' * 64} 1 a.debian.tar.xz\n {version.partition('-')[0].encode().hex():0<64} 1 a.orig.tar.gz"
        for package, version, binaries in listed
    )
    chosen = choose_packages(parse_packages(index), name, major)
    assert [package.upstream_version for package in chosen] == expected
