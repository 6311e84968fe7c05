"""The first bundle that was posted must always open, and a damaged or hostile one never."""

import gzip
import hashlib
import io
import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

import pagelab
from pagelab.lab.bundle import archive
from pagelab.lab.bundle.archive import is_bundle, read_bundle
from pagelab.lab.bundle.repeating import Repetition
from pagelab.report import repetition_plan

SAMPLE = Path(__file__).with_name("bundle-1.tar.gz")
TOP = "pagelab-bundle/"


def altered(path, change=lambda manifest: None, files=None, members=()):
    """Write the sample again, with its manifest changed, and with listed `files` or raw `members` added."""
    contents = {name: file.content for name, file in read_bundle(SAMPLE).files.items()} | (files or {})
    manifest = json.loads(contents.pop("bundle.json"))
    manifest["files"] = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    change(manifest)
    with tarfile.open(path, "w:gz") as packed:
        for name, content in ({"bundle.json": json.dumps(manifest).encode()} | contents).items():
            member = tarfile.TarInfo(TOP + name)
            member.size = len(content)
            packed.addfile(member, io.BytesIO(content))
        for name, kind in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "elsewhere"
            packed.addfile(member)
    return path


def without_sources(manifest):
    for variant in manifest["variants"]:
        variant["source"] = None


def test_version_1(scratch):
    bundle = read_bundle(SAMPLE)
    baseline, variant = bundle.manifest.variants
    assert baseline.source.commit == variant.source.commit
    assert [each.subject for each in variant.source.changes] == ["Cost more", "Uncommitted changes"]
    assert variant.with_paths("").settings == {"work_mem": "7MB"}
    [result] = bundle.manifest.original.results
    assert (result.label, result.verdict, round(result.change_percent)) == ("cost", "slower", 30)
    bundle.unpack(scratch / "files")
    assert "+random_page_cost = 130" in (scratch / "files" / variant.patches[0].file).read_text()
    assert (scratch / "files" / variant.extensions[0] / "Makefile").is_file()
    assert Repetition(read_bundle(altered(scratch / "b", without_sources))).study.metric == ("cost",)


def test_a_bundle_is_known_by_its_content(scratch):
    (scratch / "attachment.bin").write_bytes(gzip.decompress(SAMPLE.read_bytes()))
    assert is_bundle(scratch / "attachment.bin")
    assert read_bundle(scratch / "attachment.bin").manifest == read_bundle(SAMPLE).manifest
    assert not is_bundle(SAMPLE.parent / "v1/study.toml")


def test_a_run_of_the_first_release_is_refused_with_a_reason(scratch):
    with closing(sqlite3.connect(scratch / "run.sqlite")) as connection:
        connection.executescript((SAMPLE.parent / "v1/run.sql").read_text())
    with pytest.raises(pagelab.Refused, match="An earlier pagelab made it"):
        pagelab.write_bundle(scratch, scratch / "b.tar.gz")


@pytest.mark.parametrize(
    ("name", "kind", "said"),
    [
        (TOP + "../outside", tarfile.REGTYPE, "not a plain path"),
        ("/outside", tarfile.REGTYPE, "not a plain path"),
        (TOP + "extensions/1/x/.git/config", tarfile.REGTYPE, "not a plain path"),
        (TOP + "patches/\x1b[2J", tarfile.REGTYPE, "not a plain path"),
        (TOP + "patches/" + "x" * 256, tarfile.REGTYPE, "not a plain path"),
        (TOP + "patches/link", tarfile.SYMTYPE, "not a regular file"),
        (TOP + "patches/link", tarfile.LNKTYPE, "not a regular file"),
        (TOP + "patches/pipe", tarfile.FIFOTYPE, "not a regular file"),
        (TOP + "bundle.json", tarfile.REGTYPE, "twice"),
        (TOP + "patches/unlisted", tarfile.REGTYPE, "does not belong"),
    ],
)
def test_only_plain_listed_files_are_unpacked(scratch, name, kind, said):
    with pytest.raises(pagelab.Refused, match=said):
        pagelab.run_bundle(altered(scratch / "b", members=[(name, kind)]), out=scratch / "run")
    assert not (scratch / "run").exists()


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"source.git/config": b""}, "does not belong"),
        ({"patches/a": b"", "patches/a/b": b""}, "also a file"),
        ({"workloads/1/cost.sql": gzip.compress(b"SELECT 1")}, "cannot be shown"),
        ({"patches/a": b"Content-Transfer-Encoding: base64\n\nLS0t"}, "cannot be shown"),
    ],
)
def test_files_that_would_not_be_what_they_seem(scratch, files, said):
    with pytest.raises(pagelab.Refused, match=said):
        read_bundle(altered(scratch / "b", files=files))


@pytest.mark.parametrize(
    ("place", "value", "said"),
    [
        (["format_version"], 2, "Upgrade pagelab"),
        (["surprise"], 1, "is not valid"),
        (["setup"], "../theirs.sql", "not one of its files"),
        (["options", "from_cluster"], "theirs", "cannot set"),
        (["options", "out"], "theirs", "cannot set"),
        (["options", "rounds"], -1, "cannot be used"),
        (["variants", 0, "spec"], "patch=theirs", "outside it"),
        (["variants", 0, "spec"], "bindir=theirs", "outside it"),
        (["variants", 0, "spec"], "\x1b[2J", "a command to the terminal"),
        (["variants", 0, "spec"], "cc=patches/x", "outside it"),
        (["variants", 0, "extensions"], ["extensions/1,cflags=-x"], "is not valid"),
        (["variants", 0, "extensions"], ["extensions/../.."], "has no file of it"),
        (["variants", 0, "source"], {"commit": "--all"}, "is not valid"),
        (["workloads", 0, "choices"], ":queries=theirs", "outside it"),
        (["files", "workloads/1/cost.sql"], "0" * 64, "has been changed"),
        (["original", "results", 0, "verdict"], "great", "is not valid"),
    ],
)
def test_a_manifest_cannot_reach_beyond_the_bundle(scratch, place, value, said):
    def change(manifest):
        without_sources(manifest)
        for key in place[:-1]:
            manifest = manifest[key]
        manifest[place[-1]] = value

    with pytest.raises(pagelab.Refused, match=said):
        Repetition(read_bundle(altered(scratch / "b", change)))


def test_sizes_are_limited_and_any_cut_is_noticed(scratch, monkeypatch):
    whole = gzip.decompress(SAMPLE.read_bytes())
    end = len(whole.rstrip(b"\0"))
    for content in [SAMPLE.read_bytes()[:-9], *(whole[:size] for size in range(0, end, 211))]:
        (scratch / "cut").write_bytes(content)
        with pytest.raises(pagelab.Refused):
            read_bundle(scratch / "cut")
    (scratch / "large").write_bytes(gzip.compress(whole + bytes(archive.MAX_BYTES), compresslevel=1))
    with pytest.raises(pagelab.Refused, match="more than 64MB"):
        read_bundle(scratch / "large")
    monkeypatch.setattr(archive, "MAX_FILES", 3)
    with pytest.raises(pagelab.Refused, match="more than 3 files"):
        read_bundle(SAMPLE)


def test_the_plan_cannot_drive_the_terminal(scratch):
    def change(manifest):
        without_sources(manifest)
        manifest["notes"] = ["\x1b[2J\nBuild nothing"]

    files = {"workloads/1/cost.sql": "SELECT 1;\rSELECT 2 \u202e".encode()}
    plan = repetition_plan(Repetition(read_bundle(altered(scratch / "b", change, files))))
    assert "  | SELECT 1;\\rSELECT 2 \\u202e\n" in plan
    assert "\\x1b[2J\\nBuild nothing" in plan
