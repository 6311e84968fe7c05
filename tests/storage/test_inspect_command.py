import json
import re

import pytest

from pagelab.__main__ import main
from pagelab.base.files import file_sha256
from pagelab.storage import open_cluster


@pytest.fixture
def inspect(monkeypatch, capsys):
    """The command in this process, where the kernels are already loaded."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments, status=0):
        monkeypatch.setattr("sys.argv", ["pagelab", "inspect", *map(str, arguments)])
        assert main() == status
        return capsys.readouterr()

    return run


@pytest.fixture
def path(sample_of):
    return sample_of("4k").path


def fingerprint(path):
    return {file: (file.stat().st_mtime_ns, file.is_file() and file_sha256(file)) for file in path.rglob("*")}


def test_json_from_the_real_command_and_nothing_written(pagelab, sample_of, path):
    before = fingerprint(path)
    result = json.loads(pagelab("inspect", path, "--json").stdout)
    assert fingerprint(path) == before
    assert (result["block_size"], result["control"]["major"]) == (4096, 18)
    [churn] = [one for one in result["relations"] if one["name"] == "churn"]
    expected = sample_of("4k").counts[churn["oid"]]._asdict()
    assert {key: churn[key] for key in expected} == expected


def test_the_listing(inspect, path):
    text = inspect(path).out
    assert "PostgreSQL 18, shut down" in text
    assert 'Database "postgres": no checksum failures' in text
    assert re.search(r"^public\.größe +table +1 +77 +0 ", text, re.M)
    assert re.search(r"^public\.frozen +table .* 9\d% +9\d%$", text, re.M)
    assert re.search(
        r"^public\.toasted +table.*\npg_toast\.\w+ +toast.*\npg_toast\.\w+_index +btree", text, re.M
    )
    assert re.search(r"^public\.loose +unlogged table", text, re.M)
    assert r'public."line\nbreak\x1b[31m"' in text
    assert "pg_catalog.pg_class" not in text
    assert "pg_catalog.pg_class" in inspect(path, "--system", "--database", "template0").out


@pytest.mark.parametrize(
    ("relation", "block", "words"),
    [
        ("churn", 0, ["|HHHHHHppp", "redirect", "heap-only", "dead item"]),
        ("held", 0, ["recently deleted", "pending"]),
        ("frozen", 0, ["all-visible in the map, all-frozen in the map"]),
        ("churn_pkey", 0, ["metapage"]),
        ("churn_pkey", 3, ["root, level 1", "block 1"]),
        ("shapes_a_idx", 1, ["special area"]),
        ("toasted_id_seq", 0, ["live", "SS|"]),
    ],
)
def test_drawing_a_block(inspect, path, relation, block, words):
    text = inspect(path, "--relation", relation, "--block", block).out
    assert [word for word in words if word not in text] == []
    assert sum(map(int, re.findall(r" (\d+) B$", text, re.M))) == 4096
    assert json.loads(inspect(path, "--relation", relation, "--block", block, "--json").out)["block"] == block


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--block 0", "needs a relation"),
        ("--relation churn --block 9999", "Its blocks are 0 to"),
        ("--relation churn --block=-1", "has no block -1"),
        ("--relation empty --block 0", "It is empty"),
        ("--relation churn --block one", "--block"),
        ("--database nowhere", "no database"),
        ("--jobs 0", "1 or more"),
    ],
)
def test_bad_usage(inspect, path, arguments, words):
    assert words in inspect(path, *arguments.split(), status=2).err


def test_a_directory_of_configuration_leads_to_the_data(inspect, path, scratch):
    (scratch / "postgresql.conf").write_text(f"data_directory = '{path}'\n")
    assert json.loads(inspect(scratch, "--relation", "far", "--json").out)["path"] == str(path)


def test_not_a_cluster(inspect, scratch):
    assert "is not a PostgreSQL cluster" in inspect(scratch, status=2).err


def test_damage_is_shown_and_fails_the_command(inspect, sample_of, scratch, harm):
    path = sample_of("4k").copy(scratch / "d")
    file = open_cluster(path).find_relation("churn").path
    for block in range(3, 28):
        harm.flip(file, block * 4096 + 4095)
    shown = inspect(path, status=1)
    assert f'error: cannot read block 3 of "{file}" (public.churn)' in shown.err
    assert "first of 25" in shown.err
    assert re.search(r"^public\.churn +table .* 25 +25$", shown.out, re.M)
    assert "5 more damaged blocks" in shown.out
    [churn] = json.loads(inspect(path, "--relation", "churn", "--json", status=1).out)["relations"]
    assert churn["checksum_failures"] == 25
    drawn = inspect(path, "--relation", "churn", "--block", 3, status=1)
    assert "checksum does not match" in drawn.err
    assert re.search(r"^ +\d+  live ", drawn.out, re.M)


@pytest.mark.wide
def test_the_first_compilation_is_announced_once(pagelab, path, scratch):
    done = pagelab("inspect", path, "--relation", "frozen", env={"PAGELAB_CACHE": str(scratch)})
    assert done.stderr.count("Compiling") == 1
