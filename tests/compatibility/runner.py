"""Run the trials in a PAGELAB_HOME of their own, with copies of the builds, and print a table."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import psycopg

from compatibility import backups, extensions, pooler
from compatibility.trial import Failed, Trial
from pagelab import PagelabError, ensure_build
from pagelab.base.accounts import server_account
from pagelab.base.scratch import scratch_directory
from support import copy_build

CONTROL = "8k"
TRIALS = {
    "pgvector": extensions.pgvector,
    "pg_partman": extensions.pg_partman,
    "pg_cron": extensions.pg_cron,
    "pg_repack": extensions.pg_repack,
    "pgaudit": extensions.pgaudit,
    "pgbackrest": backups.pgbackrest,
    "packaged-pgbackrest": backups.packaged_pgbackrest,
    "barman-rsync": backups.barman_with_rsync,
    "barman-postgres": backups.barman_with_pg_basebackup,
    "pgbouncer": pooler.pgbouncer,
    "postgis": extensions.postgis,
}


def main():
    """Return 1 if a trial fails at another size in a way that it does not at 8k."""
    arguments = _parse_arguments()
    sizes = arguments.sizes.split(",")
    columns = list(dict.fromkeys([*sizes, CONTROL]))
    originals = {size: ensure_build(f"{size},pg={arguments.pg}") for size in columns}
    logs = arguments.logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)
    os.umask(0o022)
    differs = False
    with scratch_directory(Path(tempfile.gettempdir())) as work:
        os.environ |= {"PAGELAB_HOME": str(work / "home"), "PAGELAB_CACHE": ""}
        builds = {size: copy_build(build, work / "home") for size, build in originals.items()}
        (work / "tools").mkdir()
        _show_row([f"PostgreSQL {builds[CONTROL].version}", "version", *columns])
        _show_row(["---"] * (len(columns) + 2))
        for name in arguments.names:
            results = {size: _run(name, builds[size], work, logs / f"{name}-{size}.log") for size in sizes}
            failures = {text for _, text, has_passed in results.values() if not has_passed}
            if failures and CONTROL not in results:
                results[CONTROL] = _run(name, builds[CONTROL], work, logs / f"{name}-{CONTROL}.log")
            differs |= any(text != results[CONTROL][1] for text in failures)
            versions = dict.fromkeys(version for version, _, _ in results.values())
            cells = [results[size][1] if size in results else "" for size in columns]
            _show_row([name, " / ".join(filter(None, versions)), *cells])
    return int(differs)


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/compatibility", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(TRIALS)}")
    parser.add_argument("--sizes", default="4k,32k", help="8k is added as the control where a trial fails")
    parser.add_argument("--pg", default="18", help="the major version")
    parser.add_argument("--logs", type=Path, default=Path("pagelab-runs/compatibility"))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(TRIALS):
        parser.error(f"there is no trial {min(unknown)}; choose from {', '.join(TRIALS)}")
    # The system's package may be too old for the default major, so it runs only if it is named.
    arguments.names = arguments.names or [name for name in TRIALS if name != "packaged-pgbackrest"]
    return arguments


def _run(name, build, work, log):
    """Return the program's version, the text for the table, and whether it passed."""
    log.write_text("")
    (directory := work / "trial").mkdir()
    server_account().give(directory)
    trial = Trial(build, directory, work / "tools", log)
    try:
        text, has_passed = TRIALS[name](trial), True
    except (Failed, PagelabError, psycopg.Error, AssertionError) as error:
        trial.note(str(error))
        text, has_passed = f"**{str(error).splitlines()[0]}**", False
    finally:
        shutil.rmtree(directory)
    sys.stderr.write(f"{name} on {build.name}: {text}\n")
    return trial.version, text, has_passed


def _show_row(cells):
    sys.stdout.write(f"| {' | '.join(cells)} |\n")
    sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
