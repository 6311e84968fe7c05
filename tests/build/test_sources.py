import base64
import gzip
import lzma
import quopri

import pytest

from pagelab.build.builder import ensure_build
from pagelab.errors import PagelabError, Refused
from pagelab.registry.builds import list_builds
from support import output_of

DIFF = """--- a/src/backend/main.c
+++ b/src/backend/main.c
@@ -4,5 +4,6 @@
 int
 main(void)
 {
+\tprintf("patched = ");
 \tprintf("%s %d\\n", PG_VERSION, BLCKSZ);
 \treturn 0;
"""
MANGLED = DIFF.replace('+\tprintf("patched = ");\n \t', "+\tputs(0);\n-\t").replace("+4,6", "+4,5")
MAIL = "From 0 Mon Sep 17 00:00:00 2001\nSubject: [PATCH] x\nContent-Transfer-Encoding: {}\n\n"


FLOWED = "MIME-Version: 1.0\nContent-Type: text/plain; format=flowed\n\n" + DIFF.replace("\n ", "\n  ")


def runs(build):
    return output_of(f"{build.bindir}/postgres")


def git(repository, *arguments):
    return output_of("git", "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments, cwd=repository)


def test_the_newest_release_is_downloaded_named_and_remembered(mirror):
    for version in ("17.20", "18.2", "18.10", "19.0"):
        mirror.release(version)
    events = []
    assert runs(ensure_build("4k", events.append)) == "18.10 4096"
    assert any("Using PostgreSQL 18.10" in getattr(event, "text", "") for event in events)

    mirror.requests.clear()
    mirror.release("18.11")
    assert ensure_build("8k").version == "18.10"
    assert mirror.requests == []
    assert ensure_build("8k,pg=18", update=True).version == "18.11"
    assert ensure_build("4k").version == "18.11"
    assert [ensure_build(spec).version for spec in ("pg=17", "pg=18.2")] == ["17.20", "18.2"]


def test_an_older_major_is_used_when_the_newest_cannot_be_had(mirror):
    mirror.release("18.1").unlink()
    mirror.release("16.3")
    assert ensure_build("4k").version == "16.3"


def test_a_wrong_checksum_is_never_built(mirror):
    tarball = mirror.release("18.1")
    good = tarball.read_bytes()
    tarball.write_bytes(good[:-1])
    with pytest.raises(PagelabError, match="has the checksum"):
        ensure_build("pg=18")
    assert list_builds() == []
    tarball.write_bytes(good)
    assert runs(ensure_build("pg=18")) == "18.1 8192"


def test_an_unknown_provider_is_refused(empty_home, monkeypatch):
    monkeypatch.setenv("PAGELAB_SOURCES", "ftp")
    with pytest.raises(Refused, match='unknown provider "ftp"'):
        ensure_build("4k")


def test_a_tarball(source, scratch):
    output_of("tar", "-czf", scratch / "my source's.tgz", "source", cwd=scratch)
    build = ensure_build(f"2k,source={scratch}/my source's.tgz")
    assert (runs(build), build.is_plain) == ("18.1 2048", False)


def test_a_git_revision_and_a_dirty_working_tree(source):
    git(source, "init")
    git(source, "add", ".")
    git(source, "commit", "-m", "first")
    output_of("patch", "-p1", input=DIFF, cwd=source)
    before = git(source, "status", "--porcelain", "--ignored")
    assert runs(ensure_build(f"source={source}@HEAD@{{0}}")) == "18.1 8192"
    assert runs(ensure_build(f"4k,source=file://{source}@HEAD")) == "18.1 4096"
    assert runs(ensure_build(f"source={source}")) == "patched = 18.1 8192"
    assert git(source, "status", "--porcelain", "--ignored") == before
    with pytest.raises(Refused, match="no-such-branch"):
        ensure_build(f"source={source}@no-such-branch")


@pytest.mark.parametrize(
    ("name", "said"), [("source/src", "not PostgreSQL's"), ("source/Makefile", "unpack")]
)
def test_what_is_no_source_is_refused(source, scratch, name, said):
    with pytest.raises(Refused, match=said):
        ensure_build(f"source={scratch / name}")


@pytest.mark.parametrize(
    "saved",
    [
        DIFF.encode(),
        DIFF.replace("\n", "\r\n").encode("utf-8-sig"),
        DIFF.replace("\n", "\r\n").encode("utf-16"),
        DIFF.replace(" a/", " ").replace(" b/", " ").rstrip().encode(),
        MAIL.format("base64").encode() + base64.encodebytes(DIFF.encode()),
        (MAIL.format("7bit") + "A cover letter.\n\n" + MAIL.format("quoted-printable")).encode()
        + quopri.encodestring(DIFF.encode()),
        FLOWED.replace('"patched = ', '"patched = \n').encode(),
    ],
    ids=["plain", "windows", "powershell", "no-prefix", "base64", "mbox", "flowed"],
)
def test_patches_as_they_arrive(source, scratch, saved):
    (scratch / "fix.patch").write_bytes(saved)
    assert runs(ensure_build(f"source={source},patch={scratch}/fix.patch")) == "patched = 18.1 8192"


def test_a_directory_of_patches_applies_in_order(source, scratch):
    (scratch / "series").mkdir()
    (scratch / "series/0000-cover-letter.patch").write_text("Subject: two patches\n")
    (scratch / "series/0001-a.patch.xz").write_bytes(lzma.compress(DIFF.encode()))
    second = '@@ -7 +7 @@\n-\tprintf("patched = ");\n+\tprintf("twice = ");\n'
    (scratch / "series/0002-b.PATCH").write_text(DIFF.partition("@@")[0] + second)
    assert runs(ensure_build(f"source={source},patch={scratch}/series")) == "twice = 18.1 8192"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (DIFF.replace("main.c", "gone.c"), "Rebase it"),
        (DIFF.replace("return 0", "return 1"), "some of its context is ignored"),
        ("hello\n", "holds no patch"),
        (MANGLED.replace("\t", "    "), "turns tabs into spaces"),
        (MANGLED.replace("\t", "\xa0\xa0\xa0 "), "turns tabs into spaces"),
        (DIFF.replace("PG_VERSION, ", "PG_VERSION,\n"), "wraps its lines"),
    ],
)
def test_a_bad_patch_is_refused(source, scratch, text, said):
    (scratch / "fix.patch").write_text(text)
    with pytest.raises(Refused, match=said):
        ensure_build(f"source={source},patch={scratch}/fix.patch")


def test_a_patch_that_unpacks_past_the_limit_is_refused(source, scratch):
    (scratch / "fix.patch.gz").write_bytes(gzip.compress(bytes(1 << 20)) * 2000)
    with pytest.raises(Refused, match="larger than 64MB"):
        ensure_build(f"source={source},patch={scratch}/fix.patch.gz")


def test_an_update_that_cannot_be_fetched_fails(mirror):
    mirror.release("18.1")
    ensure_build("pg=18")
    mirror.release("18.2").unlink()
    with pytest.raises(PagelabError, match=r"cannot fetch .*18\.2"):
        ensure_build("pg=18", update=True)


def write(tree, *names):
    for name in names:
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        with (tree / name).open("a") as file:
            file.write("\n")


@pytest.mark.parametrize("kind", ["committed", "nothing added", "no git"])
def test_runs_and_notes_are_not_source(source, kind):
    with (source / "Makefile").open("a") as file:
        file.write("clean:  # Keeps the ideas\n\trm -f report.html\n\t@echo See notes.txt\n")
    if kind != "no git":
        git(source, "init")
    if kind == "committed":
        git(source, "add", ".")
        git(source, "commit", "-m", "first")
    first = ensure_build(f"source={source}")
    write(source, "pagelab-runs/1/lock", "src/out/run.sqlite", "src/out/lock", "src/data/global/pg_control")
    write(source, "notes.txt", "ideas", "query.sql", "report.html", "v2/0001-fix.patch", "try/it.c")
    if kind == "committed":
        write(source, "src/backend/NOTES", "src/backend/why.md", "src/backend/.main.c.swp", "src/x.c.orig")
    assert ensure_build(f"source={source}") == first


def test_untracked_files_that_the_build_reads_are_source(source):
    git(source, "init")
    git(source, "add", ".")
    git(source, "commit", "-m", "first")
    main = source / "src/backend/main.c"
    main.write_text('#include "new.h"\n' + main.read_text().replace("PG_VERSION", "WORD"))
    for word in ("one", "two"):
        (source / "src/backend/new.h").write_text(f'#define WORD "{word}"\n')
        assert runs(ensure_build(f"source={source}")) == f"{word} 8192"

    with (source / "Makefile").open("a") as file:
        file.write("world-bin: $(CURDIR)/src/codes.txt extra.conf $(wildcard src/words/*.txt)\n")
    builds = []
    write(source, "src/codes.txt", "extra.conf")
    for name in ("src/codes.txt", "extra.conf", "src/words/a.txt", "src/include/new.dat"):
        write(source, name)
        builds.append(ensure_build(f"source={source}").key)
    assert len(set(builds)) == 4
