"""What an extension is compiled with, as a real server that loads it reports."""

import platform
import shutil
from pathlib import Path

import pytest

from pagelab.build.builder import ensure_build
from pagelab.build.extensions.installing import inherit_extensions, install_extension
from pagelab.build.installs import ensure_install
from pagelab.build.inventory import find_build
from pagelab.build.spec import parse_spec
from pagelab.registry.clusters import build_for
from pagelab.server.private_server import Server, create_private_cluster
from support import EXTENSION, copy_build, output_of

# A level above the baseline that today's machines have, and a macro that is defined from there on.
LEVEL, MACRO = {"x86_64": ("x86-64-v2", "__SSE4_2__"), "aarch64": ("armv8.1-a", "__ARM_FEATURE_ATOMICS")}[
    platform.machine()
]
BASELINE, HIGHER = 0, 1


def write_extension(directory, makefile="", answer="LEVEL", name="page_size"):
    """Its function returns `answer`, where LEVEL says whether it was compiled above the baseline."""
    directory.mkdir(parents=True)
    level = f"#ifdef {MACRO}\n#define LEVEL 1\n#else\n#define LEVEL 0\n#endif\n"
    for file in EXTENSION.iterdir():
        text = file.read_text().replace("(BLCKSZ)", f"({answer})").replace("page_size", name)
        head = {"Makefile": makefile + "\n", "page_size.c": level}.get(file.name, "")
        (directory / file.name.replace("page_size", name)).write_text(head + text)
    return directory


@pytest.fixture
def answer(bindir, scratch):
    create_private_cluster(bindir("4k"), scratch / "c")

    def ask(programs, name="page_size"):
        with Server(Path(programs), scratch / "c") as server, server.connect() as connection:
            connection.execute(f"CREATE EXTENSION IF NOT EXISTS {name}")
            return connection.execute(f"SELECT {name}()").fetchone()[0]

    return ask


@pytest.mark.parametrize(
    "makefile",
    [
        "OPTFLAGS = -march=native\nPG_CFLAGS += $(OPTFLAGS)",
        f"override CPPFLAGS += -march={LEVEL}",
        "page_size.o: CFLAGS += -march=native",
        f"PG_CFLAGS = -march=native\n%: CC = cc\nCUSTOM_COPT = -march={LEVEL}",
    ],
    ids=["as pgvector", "a level", "one file", "another compiler"],
)
def test_a_plain_build_and_its_copy_stay_at_the_baseline(home, scratch, pagelab, answer, makefile):
    source = write_extension(scratch / "fast", makefile)
    pagelab("extension", "install", source, "4k")
    pagelab("builds", "install", "4k", "--prefix", scratch / "copy")
    assert answer(scratch / "copy/bin") == BASELINE


def test_a_flag_for_one_file_stays(home, scratch, answer):
    install_extension(
        write_extension(scratch / "x", f"page_size.o: CFLAGS += -march={LEVEL}"), [find_build("4k")]
    )
    assert answer(find_build("4k").bindir) == HIGHER


def test_a_build_with_a_level_gives_it_to_the_extension(home, scratch, answer):
    """To spare a whole build, the plain one's pg_config is made to name a level."""
    build = find_build("4k")
    pg_config = Path(build.bindir, "pg_config")
    pg_config.rename(pg_config.with_name("real"))
    pg_config.write_text(
        f'#!/bin/sh\n[ "$1" = --cflags ] && exec echo -O2 -march={LEVEL}\nexec {build.bindir}/real "$@"\n'
    )
    pg_config.chmod(0o755)
    source = write_extension(scratch / "x", "PG_CFLAGS = -march=native")
    install_extension(source, [build], variables=[f"CC={shutil.which('gcc')}", "COPT=-frecord-gcc-switches"])
    assert answer(build.bindir) == HIGHER
    switches = output_of("readelf", "-p", ".GCC.command.line", f"{build.directory}/lib/page_size.so")
    assert {word for word in switches.split() if word.startswith("-march")} == {f"-march={LEVEL}"}


def test_make_variables_are_used_and_a_later_minor_gets_them_too(home, build, scratch, pagelab, answer):
    makefile = "OPTFLAGS = -march=native\nPG_CFLAGS = $(OPTFLAGS) -DEXTRA=$(extra)"
    source = write_extension(scratch / "x", makefile, "LEVEL + EXTRA")
    pagelab("extension", "install", source, "4k", f"OPTFLAGS=-O3 -march={LEVEL}", "--make", "extra=40")
    assert answer(find_build("4k").bindir) == HIGHER + 40
    newer = copy_build(build("4k"), home, "newer", minor=99)
    inherit_extensions(newer)
    assert answer(newer.bindir) == HIGHER + 40
    for bad, said in (("DESTDIR=/", "cannot be given"), ("extra", "not a make variable")):
        assert said in pagelab("extension", "install", source, "--make", bad, status=2).stderr


def test_a_spec_takes_make_variables(home, scratch, pagelab, answer):
    source = write_extension(scratch / "x", "N = 10\nPG_CFLAGS = -march=native -DN=$(N)", "LEVEL + N")
    assert answer(ensure_build(f"4k,extension={source}").bindir) == 10
    made = ensure_build(f"4k,extension={source},make=N=20")
    assert (answer(made.bindir), find_build(made.spec)) == (20, made)
    own_install = parse_spec(f"bindir={find_build('4k').bindir},extension={source},make=N=30")
    assert answer(ensure_install(own_install).bindir) == 30
    assert "no extension=" in pagelab("builds", "add", "4k,make=N=1", status=2).stderr


def test_installing_does_not_replace_the_extension_that_a_spec_names(home, scratch, pagelab, answer):
    old, new = (write_extension(scratch / f"v{number}", answer=number) for number in (1, 2))
    pinned = ensure_build(f"4k,extension={old}")
    assert "keeps the copy" in pagelab("extension", "install", new).stderr
    assert (answer(pinned.bindir), answer(find_build("4k").bindir)) == (1, 2)
    assert "has its own copy" in pagelab("extension", "install", new, pinned.name, status=2).stderr


def test_a_later_minor_gets_the_version_installed_last_and_loses_none(home, build, scratch, answer):
    for source in (
        write_extension(scratch / "x-0.9", answer=9),
        write_extension(scratch / "a/x-0.10", answer=10),
        write_extension(scratch / "b/x-0.10", answer=77, name="other"),
    ):
        install_extension(source, [find_build("4k")])
    newer = copy_build(build("4k"), home, "newer", minor=99)
    inherit_extensions(newer)
    assert (answer(newer.bindir), answer(newer.bindir, "other")) == (10, 77)


def test_the_build_that_a_cluster_starts_on_gets_the_extension_too(home, build, scratch, pagelab, answer):
    copy_build(build("4k"), home, "newer", minor=99)
    pagelab("extension", "install", EXTENSION, build("4k").name)
    assert build_for(scratch / "c").name == "newer"
    assert answer(build_for(scratch / "c").bindir) == 4096
    assert find_build("8k").extensions == []
