"""Extensions, fetched by name and judged by their own regression tests."""

import functools
import re
import shutil

import psycopg

from compatibility.trial import Failed, require, tally
from pagelab import install_extension
from pagelab.build.extensions.origins import Origins
from support import wait_until

# A mirror may have only a release from before PostgreSQL 18. These follow that major's changes of interface.
_FOR_18 = {
    ("pgvector", "0.8.0"): {
        "vacuum_delay_point()": "vacuum_delay_point(false)",
        "buildstate->tupdesc->attrs[0].": "TupleDescAttr(buildstate->tupdesc, 0)->",
    },
    ("pg_cron", "1.6.5"): {"isTopLevel, true, receiver": "isTopLevel, receiver"},
}
_MOST_INDEXED_DIMENSIONS = 2000


def pgvector(trial):
    source = _install(trial, "pgvector")
    # With the default memory, that and not the page would limit IVFFlat's dimensions.
    with trial.server(maintenance_work_mem="1GB") as server, server.connect() as connection:
        connection.execute("CREATE EXTENSION vector")
        hnsw, ivfflat = (_most_dimensions(connection, method) for method in ("hnsw", "ivfflat"))
        limits = f"indexes take {hnsw:,} (HNSW) and {ivfflat:,} (IVFFlat) dimensions"
        for method in ("hnsw", "ivfflat"):
            _check_recall(connection, method)
        return f"{_installcheck(trial, source)}; {limits}"


def postgis(trial):
    left_out = ("raster", "topology", "sfcgal", "protobuf", "json", "address-standardizer")
    options = [*(f"--without-{part}" for part in left_out), "CFLAGS=-O0", "CXXFLAGS=-O0"]
    source = _install(trial, "postgis", ["COPT=-O0 -g0"], options)
    major, minor = trial.run("geos-config", "--version").split(".")[:2]
    answers = {"POSTGIS_GEOS_VERSION": f"{major}{int(minor):02}00", "HAVE_SPGIST": "yes"}
    template = (source / "regress/core/tests.mk.in").read_text()
    makefile = re.sub(r"@(\w+)@", lambda match: answers.get(match[1], "no"), template)
    (source / "tests.mk").write_text(f"{makefile}\nlist:\n\t@echo $(TESTS)\n")
    tests = trial.run("make", "-sf", "tests.mk", "top_srcdir=.", "list", cwd=source).split()
    trial.environment |= {"POSTGIS_TOP_BUILD_DIR": str(source), "PGIS_REG_TMPDIR": str(source / "output")}
    with trial.server():
        output = trial.run("perl", "regress/run_test.pl", "--extension", *tests, cwd=source, check=False)
    for differences in sorted(source.glob("output/*diff")):
        trial.note(differences.read_text(errors="replace"))
    passed = re.findall(r"(?m)^ \S*/(\S+) \.+ ok", output)
    return tally(passed, [name for test in tests if (name := test.rpartition("/")[2]) not in passed])


def pg_partman(trial):
    _install(trial, "pgtap")
    source = _install(trial, "pg_partman")
    passed, failed = [], []
    with trial.server(max_locks_per_transaction=256) as server, server.connect() as connection:
        connection.execute("CREATE EXTENSION pgtap; CREATE SCHEMA partman")
        connection.execute("CREATE EXTENSION pg_partman SCHEMA partman")
        for test in sorted(source.glob("test/*.sql")):
            output = trial.run("prove", "--exec", "psql -XAtq -v ON_ERROR_STOP=1 -f", test, check=False)
            (passed if "Result: PASS" in output else failed).append(test.stem)
    return tally(passed, failed)


def pg_cron(trial):
    source = _install(trial, "pg_cron")
    # With an empty host, jobs connect to this server's socket and not to localhost.
    settings = {"shared_preload_libraries": "pg_cron", "cron.host": ""}
    with trial.server(**settings) as server, server.connect() as connection:
        connection.execute("CREATE EXTENSION pg_cron; CREATE TABLE ticks ()")
        connection.execute("SELECT cron.schedule('1 seconds', 'INSERT INTO ticks DEFAULT VALUES')")
        wait_until(lambda: connection.execute("SELECT FROM ticks").fetchall())
    shutil.rmtree(server.directory)
    with trial.server(**settings, **{"cron.database_name": "contrib_regression"}):
        return _installcheck(trial, source, "REGRESS_OPTS=--dbname=contrib_regression")


def pg_repack(trial):
    source = _install(trial, "pg_repack")
    with trial.server() as server, server.connect() as connection:
        for number, name in enumerate(("testts", "1testts", "test ts", 'test""ts')):
            connection.execute(
                f"""CREATE TABLESPACE "{name}" LOCATION '{trial.new_directory(str(number))}'"""
            )
        return _installcheck(trial, source / "regress")


def pgaudit(trial):
    source = _install(trial, "pgaudit")
    with trial.server(shared_preload_libraries="pgaudit,pg_stat_statements"):
        return _installcheck(trial, source, "REGRESS_OPTS=--dbname=contrib_regression")


def _install(trial, name, variables=(), options=()):
    """Install an extension from the source that its name leads to, and return a copy of that."""
    source = trial.directory / name
    found = _origins(trial.tools).find(name, trial.build.major)
    found.source.copy_to(source)
    changes = _FOR_18.get((found.name, found.version), {}) if trial.build.major >= 18 else {}
    trial.version = found.version + (", adapted" if changes else "")
    for path in source.glob("src/*.c"):
        for old, new in changes.items():
            path.write_text(path.read_text().replace(old, new))
    install_extension(source, [trial.build], variables, options=options)
    return source


@functools.cache
def _origins(directory):
    return Origins(directory)


def _installcheck(trial, source, *variables):
    pgxs = ("USE_PGXS=1", f"PG_CONFIG={trial.bindir / 'pg_config'}")
    output = trial.run("make", "installcheck", *pgxs, *variables, cwd=source, check=False)
    if (differences := source / "regression.diffs").exists():
        trial.note(differences.read_text(errors="replace"))
    # The first form is that of PostgreSQL 16 and later.
    results = [(name, word) for word, name in re.findall(r"(?m)^(ok|not ok) \d+ +[-+] (\S+)", output)]
    results += re.findall(r"(?m)^test (\S+) +\.\.\. (ok|FAILED)", output)
    return tally(
        [name for name, word in results if word == "ok"], [name for name, word in results if word != "ok"]
    )


def _most_dimensions(connection, method):
    """Find the widest vector that an index takes, both when it is built and when a row is added."""
    fits, too_wide = 0, _MOST_INDEXED_DIMENSIONS + 1
    while too_wide - fits > 1:
        width = (fits + too_wide) // 2
        insert = f"INSERT INTO wide SELECT array_fill(n, ARRAY[{width}]) FROM generate_series(1, 5) n"
        lists = "WITH (lists = 1)" if method == "ivfflat" else ""
        try:
            with connection.transaction(force_rollback=True):
                connection.execute(f"CREATE TABLE wide (v vector({width})); {insert}")
                connection.execute(f"CREATE INDEX ON wide USING {method} (v vector_l2_ops) {lists}; {insert}")
            fits = width
        except psycopg.OperationalError as error:
            if connection.closed:
                raise Failed(f"{method} crashes the server at {width} dimensions") from error
            too_wide = width
        except psycopg.InternalError:
            too_wide = width
    return fits


def _check_recall(connection, method):
    """The regression tests' indexes have one page, so try one of many pages, with changes and a VACUUM."""
    insert = (
        "INSERT INTO items (v) SELECT ARRAY(SELECT random() FROM generate_series(1, 16) WHERE n > 0)"
        " FROM generate_series(1, 1500) n"
    )
    connection.execute(f"DROP TABLE IF EXISTS items; CREATE TABLE items (id serial, v vector(16)); {insert}")
    connection.execute(f"CREATE INDEX ON items USING {method} (v vector_l2_ops); {insert}")
    connection.execute("DELETE FROM items WHERE id % 10 = 0")
    connection.execute("VACUUM items")
    connection.execute("SET enable_seqscan = off; SET ivfflat.probes = 100; SET hnsw.ef_search = 200")
    found = 0
    for [vector] in connection.execute("SELECT v::text FROM items LIMIT 20").fetchall():
        query = "SELECT id FROM items ORDER BY (v <-> %s::vector) {} LIMIT 10"
        by_index, exact = (set(connection.execute(query.format(tail), [vector])) for tail in ("", "+ 0"))
        found += len(by_index & exact)
    require(found >= 196, f"{method} finds {found} of the 200 nearest neighbours")
