"""Whether `pagelab advise` gives three set-ups their known answers, and how it reads a large log.

    python benchmarks/advice.py [cached] [random-writes] [wide-reads] [large-log] [RUNS]

Each set-up takes 10 runs by default. `random-writes` then takes an hour.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from harness import bindir, publish

from pagelab.base.files import remove_tree
from pagelab.base.scratch import scratch_directory, work_place
from pagelab.base.units import GB, format_size
from pagelab.report.tables.table import Table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.production import Production

CSV_ONLY = {"log_destination": "csvlog"}
DOCUMENTS = """
CREATE TABLE documents AS SELECT i AS id,
    (SELECT string_agg(sha512((i * 100 + j)::text::bytea), '') FROM generate_series(1, 94) j) AS body
    FROM generate_series(1, 5000) i;
ALTER TABLE documents ADD PRIMARY KEY (id); ANALYZE
"""
READ_DOCUMENT = "\\set id random(1, 5000)\nSELECT crc32c(body) FROM documents WHERE id = :id\n"


def pagelab(place, *arguments):
    """Return the command's JSON, its seconds and its peak memory."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "pagelab", *map(str, arguments), "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=place)
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, printed
    return json.loads(printed), time.perf_counter() - started, usage.ru_maxrss * 1024


def publish_answers(case, runs, place, *arguments):
    answers, seconds = Counter(), []
    for _ in range(runs):
        advice, taken, _ = pagelab(place, "advise", *arguments)
        chosen = advice["recommendation"]
        print(chosen["headline"], *chosen["reasons"], sep="\n  ", file=sys.stderr)
        answers[chosen["headline"].partition(":")[0]] += 1
        seconds.append(taken)
    rows = [
        [case, answer, f"{count} of {runs}", f"{statistics.median(seconds):.0f} s"]
        for answer, count in answers.items()
    ]
    publish(Table(["set-up", "answer", "runs", "median time"], rows))


def cached(place, runs):
    with Production(bindir("8k"), place / "data", CSV_ONLY) as server:
        server.pgbench("--initialize", "--scale=2")
        server.pgbench("-n", "-c4", "-t5000")
        with subprocess.Popen(
            server.pgbench_command("-n", "-c4", "-R500", "-T3600"), stdout=subprocess.DEVNULL
        ) as load:
            try:
                publish_answers("pgbench, in the cache", runs, place, server.conninfo())
            finally:
                load.kill()


def logged(server, place, *load):
    """Do what `advise` tells an operator to do, and return the arguments for its next command."""
    server.change(log_min_duration_statement=0)
    backup = server.back_up(place / "backup", "--format=tar", "--compress=lz4")
    server.pgbench("-n", "-c4", "-Mprepared", *load)
    return backup, "--workload", server.log("csv"), "--candidate=4k", "--candidate=32k"


def random_writes(place, runs):
    settings = CSV_ONLY | {"shared_buffers": "32MB", "effective_cache_size": "32MB"}
    with Production(bindir("8k"), place / "data", settings) as server:
        server.pgbench("--initialize", "--scale=20", "--fillfactor=90")
        arguments = logged(server, place, "-bsimple-update", "-t10000")
    publish_answers("random writes, ten times the cache", runs, place, *arguments)


def wide_reads(place, runs):
    (place / "read").write_text(READ_DOCUMENT)
    with Production(bindir("8k"), place / "data", CSV_ONLY) as server:
        server.run(DOCUMENTS)
        arguments = logged(server, place, "-f", place / "read", "-t20000")
    publish_answers("reads of 6 kB values", runs, place, *arguments)


def large_log(place, _):
    with Production(bindir("8k"), place / "data", CSV_ONLY | {"fsync": "off"}) as server:
        server.pgbench("--initialize", "--scale=2")
        backup, rows = server.back_up(place / "backup"), []
        server.change(log_min_duration_statement=0)
        for size in (GB // 10, GB):
            while server.log("csv").stat().st_size < size:
                server.pgbench("-n", "-c4", "-T1")
            sides = [f"bindir={bindir('8k')}"] * 2
            options = ["--from-cluster", backup, "--workload", server.log("csv"), "--budget=1s"]
            run, seconds, peak = pagelab(place, "compare", *sides, *options)
            statements = run["results"][0]["replay"]["replayable"]
            rows.append(
                [
                    format_size(server.log("csv").stat().st_size),
                    f"{statements:,}",
                    f"{seconds:.0f} s",
                    format_size(peak),
                ]
            )
    columns = ["csvlog", "statements", "the whole command", "peak memory"]
    publish(Table(columns, rows, columns))


PARTS = {"cached": cached, "random-writes": random_writes, "wide-reads": wide_reads, "large-log": large_log}

if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if not word.isdigit()]
    if not set(names) <= set(PARTS):
        sys.exit(__doc__)
    with scratch_directory(work_place()) as scratch:
        for name in names or PARTS:
            (scratch / name).mkdir(0o755)
            PARTS[name](scratch / name, next((int(word) for word in sys.argv[1:] if word.isdigit()), 10))
            remove_tree(scratch / name)
