"""What shuffling functions gains over shuffling files, in an extension's library and in the server.

    python benchmarks/layouts.py [library] [server]

`server` builds PostgreSQL once, with a section for each function. Each takes about 4 minutes of measuring.
"""

import sys
import tempfile
from pathlib import Path

from harness import bindir, publish

import pagelab
from pagelab.base.scratch import scratch_directory
from pagelab.build import ensure_install, parse_spec
from pagelab.build.layouts.objects import FUNCTIONS, objects_directory
from pagelab.report.tables.table import Table

PATCHES = Path(__file__).with_name("patches").absolute()
MAKEFILE = "MODULES = bench\nPGXS := $(shell $(PG_CONFIG) --pgxs)\ninclude $(PGXS)\n"
# A typical microbenchmark: short loops in small functions. UNUSED_BYTES only moves them.
LIBRARY = r"""
#include "postgres.h"
#include "fmgr.h"
PG_MODULE_MAGIC;
PG_FUNCTION_INFO_V1(bench);
void unused(void);
void unused(void) { __asm__(".skip " CppAsString2(UNUSED_BYTES)); }
static uint32 values[64];
pg_noinline int position(uint32 wanted);
int position(uint32 wanted)
{
    for (int i = 0; i < 64; i++)
        if (values[i] == wanted)
            return i;
    return -1;
}
Datum bench(PG_FUNCTION_ARGS)
{
    int sum = 0;
    for (int i = 0; i < 64; i++)
        values[i] = i;
    for (int turn = 0; turn < 200000; turn++)
        sum += position(48);
    PG_RETURN_INT32(sum);
}
"""
WORKLOAD = """format_version = 1
setup = "CREATE FUNCTION bench() RETURNS int AS '$libdir/bench' LANGUAGE C"
run = "SELECT bench()"
"""
COLUMNS = ["case", "shuffled", "change", "95% interval", "verdict"]


def rows_of(run, shuffled):
    return [
        [
            each.variant,
            shuffled,
            f"{each.change_percent:+.1f}%",
            f"{each.low_percent:+.1f} to {each.high_percent:+.1f}",
            each.verdict,
        ]
        for each in run.results
    ]


def library(scratch):
    """The same code on every side, so any verdict of slower or faster is a false one."""
    specs, rows = [], []
    (scratch / "bench.toml").write_text(WORKLOAD)
    for unused_bytes in (8, 24, 40, 56):
        (source := scratch / f"unused-{unused_bytes}").mkdir()
        (source / "Makefile").write_text(MAKEFILE)
        (source / "bench.c").write_text(f"#define UNUSED_BYTES {unused_bytes}\n{LIBRARY}")
        specs.append(f"extension={source},name={unused_bytes - 8} unused bytes")
    for shuffled, base in (("nothing", f"bindir={bindir('8k')}"), ("functions", "8k")):
        options = {"base": base, "workloads": scratch / "bench.toml", "out": scratch / shuffled}
        rows += rows_of(pagelab.compare(*specs, budget="90s", **options), shuffled)
    publish(Table(COLUMNS, rows, COLUMNS[2:4]))


def server(scratch):
    """Both ways link the very same objects. They take turns, since the machine's noise drifts."""
    base = "cflags=-ffunction-sections"
    specs = ["8k", f"patch={PATCHES / 'unused-function.patch'},name=an unused function"]
    builds = [ensure_install(parse_spec(base, spec)).build for spec in specs]
    lists = {
        path: path.read_text() for path in (objects_directory(each.objects) / FUNCTIONS for each in builds)
    }
    rows = []
    try:
        for turn, shuffled in enumerate(["files", "functions"] * 2):
            for path, text in lists.items():
                path.write_text(text) if shuffled == "functions" else path.unlink()
            options = {"base": base, "workloads": "index-only-scan", "out": scratch / str(turn)}
            rows += rows_of(pagelab.compare(*specs, budget="60s", **options), shuffled)
    finally:
        for path, text in lists.items():
            path.write_text(text)
    publish(Table(COLUMNS, rows, COLUMNS[2:4]))


if __name__ == "__main__":
    parts = {"library": library, "server": server}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for part in sys.argv[1:] or parts:
        with scratch_directory(Path(tempfile.gettempdir())) as directory:
            parts[part](directory)
