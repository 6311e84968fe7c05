import hashlib
import json
import os
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest

import pagelab as library
from pagelab.advice.limits import Limits
from pagelab.server.private_server import Server, create_private_cluster
from support import output_of
from support.production import Production

SHOP = """
CREATE TABLE "<b>orders" AS SELECT i AS id, md5(i::text) AS note FROM generate_series(1, 30000) i;
CREATE INDEX by_id ON "<b>orders" (id);
CREATE TABLE letters AS
    SELECT i, (SELECT string_agg(md5(i || '/' || j), '') FROM generate_series(1, 45) j) AS body
    FROM generate_series(1, 300) i;
CREATE TABLE keys AS SELECT left(body, 900) AS key FROM letters LIMIT 3;
CREATE INDEX long_keys ON keys (key);
CREATE INDEX prefixes ON keys USING spgist (key);
"""
# Its cost is set by the block size, so that the right answer does not rest on this machine's speed.
FAVOURS_4K = "SELECT count(*) FROM letters, pg_sleep(0.05 * (current_setting('block_size') <> '4096')::int)"


@pytest.fixture(scope="module")
def shop(bindir, module_scratch):
    directory = module_scratch / "my shop"
    create_private_cluster(bindir("8k"), directory)
    with Server(bindir("8k"), directory, {"fsync": "off"}) as server, server.connect() as connection:
        connection.execute(SHOP)
    return directory


def digest(directory):
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return [(path, hashlib.md5(path.read_bytes()).digest()) for path in files]


def test_without_a_workload_it_reads_every_size_and_is_undecided(shop):
    advice = library.advise(shop)
    sizes = {size.block_size // 1024: size for size in advice.sizes}
    blocked = [size for size in sizes if "long_keys" in [each.relation for each in sizes[size].blockers]]
    assert (list(sizes), blocked) == ([1, 2, 4, 8, 16, 32], [1, 2])
    assert (sizes[4].inline_rows, sizes[8].inline_rows) == (300, 0)
    assert sizes[4].btree_depth >= sizes[32].btree_depth == 2
    chosen = advice.recommendation
    assert (chosen.block_size, chosen.is_decided, chosen.command) == (8192, False, None)
    assert chosen.headline == "Undecided: measure your own queries with --workload FILE.sql."

    text = " ".join(library.format_advice(advice).split())
    assert all(
        said in text for said in ("long_keys", "8,191", "NOTIFY", "backup tools", "extension", "Kept inline")
    )
    assert "fits no no perhaps yes yes yes" in text
    page = library.format_advice(advice, "html")
    assert "&lt;b&gt;orders" in page
    assert "<b>orders" not in page


def test_unsure_results_are_undecided_and_rows_are_measured_toasted(shop, scratch, monkeypatch):
    def change_the_cost_of_4k(event):
        if getattr(event, "label", "") == "Measuring 3 rounds":
            (scratch / "cost").write_text(["0.5", "1.5", "1"][int(event.done)])

    (scratch / "cost").write_text("1")
    (scratch / "q.toml").write_text(f"""metric = "n"
        run = '''SELECT CASE current_setting('block_size')
            WHEN '4096' THEN pg_read_file('{scratch}/cost')::float ELSE 1 END AS n'''""")
    monkeypatch.chdir(scratch)
    advice = library.advise(
        shop, workloads=["q.toml"], candidates=["4k"], rounds=3, progress=change_the_cost_of_4k
    )
    [result], chosen = advice.run.results, advice.recommendation
    assert (result.verdict, chosen.is_decided, chosen.is_change) == ("unsure", False, False)
    assert chosen.headline.startswith("Undecided: measure again with --budget ")
    assert "Stay at" not in library.format_advice(advice)
    assert result.on_baseline.counters["toast_bytes"] < 300 * 1440 < result.on_variant.counters["toast_bytes"]


@pytest.mark.wide
def test_a_winner_comes_with_a_command_that_gives_the_predicted_cluster(pagelab, bindir, shop, scratch):
    (scratch / "q.sql").write_text(FAVOURS_4K)
    before = digest(shop)
    options = [
        "--workload=q.sql",
        "--candidate=4k",
        "--candidate=2k",
        "--memory=2MB",
        "--rounds=6",
        "--out=run",
    ]
    done = pagelab("advise", shop, *options, "--json", cwd=scratch)
    advice = json.loads(done.stdout)
    chosen, [result] = advice["recommendation"], advice["run"]["results"]
    assert "This takes about" in done.stderr
    assert (chosen["block_size"], result["on_variant"]["settings"]["shared_buffers"]) == (4096, "2MB")
    assert all(
        said in " ".join(chosen["reasons"]) for said in ("measured toasted", "converted to 2k", "NOTIFY")
    )
    assert "Move to 4k." in (scratch / "run/advice.html").read_text()
    assert digest(shop) == before

    pagelab(*shlex.split(chosen["command"])[1:])
    predicted = {each["name"]: each["new_bytes"] for each in advice["sizes"][1]["relations"]}
    with Server(bindir("4k"), shop.with_name("my shop-4k")) as server, server.connect() as connection:
        for name in ("<b>orders", "by_id", "letters"):
            assert connection.execute("SELECT pg_relation_size(quote_ident(%s))", [name]).fetchone() == (
                predicted[name],
            )


@pytest.mark.wide
def test_a_base_backup_with_a_workload_that_fails_at_4k(pagelab, bindir, shop, scratch):
    with Server(bindir("8k"), shop) as server:
        output_of(bindir("8k") / "pg_basebackup", "-d", server.conninfo(), "-cfast", "-D", scratch / "backup")
    (scratch / "q.sql").write_text("SELECT pg_notify('c', repeat('x', 5000))")
    done = pagelab(
        "advise", "backup", "--workload=q.sql", "--candidate=4k", "--rounds=3", cwd=scratch, status=1
    )
    assert "payload string too long" in done.stdout
    assert "Stay at 8k." in done.stdout


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"budget": "1min"}, "there is no workload"),
        ({"workloads": ["seq-scan"]}, "built-in"),
        ({"workloads": ["missing.sql"]}, "cannot read"),
        ({"workloads": ["q.sql"], "memory": "256"}, "less than 1MB"),
        ({"workloads": ["q.sql"], "candidates": ["4k"]}, "too little disk space"),
    ],
)
def test_refusals_come_before_any_copy(shop, scratch, monkeypatch, options, said):
    monkeypatch.chdir(scratch)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 << 20))
    (scratch / "q.sql").write_text("SELECT 1")
    with pytest.raises(library.Refused, match=said):
        library.advise(shop, **options)
    assert not (scratch / "pagelab-runs").exists()


@pytest.mark.parametrize("size", ["4k", pytest.param("32k", marks=pytest.mark.wide)])
def test_the_server_agrees_on_the_longest_notify_payload(build, bindir, scratch, size):
    longest = Limits.of(build(size).format.block_size).notify_payload
    create_private_cluster(bindir(size), scratch / "c")
    with Server(bindir(size), scratch / "c") as server, server.connect() as connection:
        connection.execute("SELECT pg_notify('c', %s)", ["x" * longest])
        with pytest.raises(psycopg.Error, match="too long"):
            connection.execute("SELECT pg_notify('c', %s)", ["x" * (longest + 1)])


def test_a_tar_backup_and_a_log_that_writes_are_measured_beside_the_cheap_alternatives(
    pagelab, bindir, scratch
):
    settings = {
        "shared_buffers": "24MB",
        "checkpoint_timeout": "10min",
        "log_destination": "csvlog",
        "fsync": "off",
    }
    with Production(bindir("8k"), scratch / "data", settings) as server:
        (scratch / "space").mkdir(0o700)
        server.account.give(scratch / "space")
        server.run(f"CREATE TABLESPACE space LOCATION '{scratch}/space'")
        server.pgbench("--initialize", "--tablespace=space")
        server.change(log_min_duration_statement=0)
        backup = server.back_up(scratch / "backup", "--format=tar", "--compress=zstd")
        server.pgbench("-n", "-c2", "-t100", "-Mprepared")
    before = digest(scratch / "space")
    options = [
        "--workload",
        server.log("csv"),
        "--wal",
        server.directory,
        "--candidate=4k",
        "--rounds=3",
        "--json",
    ]
    done = pagelab("advise", backup, *options, cwd=scratch)
    advice = json.loads(done.stdout)
    results = {each["variant"]: each for each in advice["run"]["results"]}
    assert list(results) == ["4k", "wal_compression", "rarer checkpoints"]
    assert all(each["is_steady"] and not each["replay"]["errors"] for each in results.values())
    assert results["4k"]["on_variant"]["settings"]["shared_buffers"] == "24MB"
    rarer = results["rarer checkpoints"]
    assert [rarer[side]["counters"]["checkpoints"] for side in ("on_baseline", "on_variant")] == [6, 3]
    assert (advice["directory"], advice["wal"]["block_size"]) == (str(backup), 8192)
    assert not Path(re.search(r"unpacked in (\S+),", done.stderr)[1]).exists()
    assert digest(scratch / "space") == before


def test_a_tar_backup_that_is_cut_short_or_has_no_wal_is_refused(bindir, scratch):
    with Production(bindir("8k"), scratch / "data") as server:
        backup = server.back_up(scratch / "backup", "--format=tar")
    (backup / "pg_wal.tar").unlink()
    with pytest.raises(library.Refused, match="has no WAL"):
        library.advise(backup / "base.tar")
    os.truncate(backup / "base.tar", 5_000_123)
    with pytest.raises(library.Refused, match="not a whole tar backup"):
        library.advise(backup)
