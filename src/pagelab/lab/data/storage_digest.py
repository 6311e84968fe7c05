"""Tell whether two builds of one source directory would store the same data in the same way.

Developers rarely raise the catalog version in a patch, so it cannot decide this alone. The digest also covers
all that initdb reads, the libraries, and the pages that the server writes for a small sample of tables and
indexes.
"""

import hashlib
from pathlib import Path

from pagelab.base.files import digest_of, file_sha256
from pagelab.errors import ServerFailed
from pagelab.pgdata.control import read_format
from pagelab.server import SingleUser

_LSN_AND_CHECKSUM_BYTES = 10

_ROWS = """
    SELECT n, n * 7919 % 101, md5(n::text), n / 7.0, n / 7.0::float8, md5(n::text)::uuid,
        timestamptz '2000-01-01 00:00+00' + n * interval '1 min', jsonb_build_object('n', n, 'k', n % 9),
        ARRAY[n % 50, n % 7], int4range(n, n + 9), point(n * 7919 % 1009, n),
        to_tsvector('english', 'the rows ' || n % 30),
        CASE n % 250 WHEN 0 THEN repeat(n::text, 3000) WHEN 1 THEN
            (SELECT string_agg(md5((n + m)::text), '') FROM generate_series(1, 300) m) END
    FROM generate_series({first}, {last}) n
"""
_SAMPLE = (
    """CREATE TABLE sample (id int PRIMARY KEY, few bigint, word text, amount numeric, ratio float8,
        key uuid, moment timestamptz, document jsonb, list int[], span int4range, place point,
        words tsvector, long text)""",
    f"INSERT INTO sample {_ROWS.format(first=1, last=1500)}",
    *(f"CREATE INDEX ON sample ({columns})" for columns in ("few", "word", "key, amount")),
    *(f"CREATE INDEX ON sample USING hash ({column})" for column in ("id", "word")),
    *(f"CREATE INDEX ON sample USING gin ({column})" for column in ("document", "list", "words")),
    "CREATE INDEX ON sample USING brin (moment) WITH (pages_per_range = 4)",
    f"INSERT INTO sample {_ROWS.format(first=1501, last=3000)}",
    "UPDATE sample SET ratio = 0 WHERE id % 11 = 0",
    "DELETE FROM sample WHERE id % 13 = 0",
    "VACUUM (FREEZE, ANALYZE) sample",
    # These two choose at random where to insert a row, so they are only built.
    *(f"CREATE INDEX ON sample USING {method} (place)" for method in ("gist", "spgist")),
    "CREATE TABLE copied AS SELECT * FROM sample",
)
_STATISTICS = (
    "SELECT md5(string_agg(s::text, '' ORDER BY attname)) FROM pg_stats s WHERE tablename = 'sample'"
)
_FILES = "SELECT pg_relation_filepath(oid) FROM pg_class WHERE oid >= 16384 AND relfilenode <> 0 ORDER BY oid"


def storage_digest(bindir: Path, empty_cluster: Path) -> str | None:
    """Return the digest, or None if the build fails on the sample. This spoils `empty_cluster`."""
    try:
        with SingleUser(bindir, empty_cluster, "postgres", {}) as server:
            server.run("SET search_path = public")
            for statement in _SAMPLE:
                server.run(" ".join(statement.split()))
            statistics, files = server.run(_STATISTICS), server.run(_FILES)
    except ServerFailed:
        return None
    cluster_format = read_format(empty_cluster)
    pages = hashlib.sha256()
    for (name,) in files:
        for fork in sorted(empty_cluster.glob(f"{name}*")):
            content = fork.read_bytes()
            for start in range(0, len(content), cluster_format.block_size):
                pages.update(content[start + _LSN_AND_CHECKSUM_BYTES : start + cluster_format.block_size])
    install = bindir.parent
    inputs = [
        *(install / "share").rglob("*"),
        *(install / "lib").glob("*.so"),
        bindir / "initdb",
        bindir / "pgbench",
    ]
    contents = {str(path.relative_to(install)): file_sha256(path) for path in inputs if path.is_file()}
    return digest_of([cluster_format, contents, statistics, pages.hexdigest()])
