"""Find the tables that a workload wrote to, and digest what they hold afterwards."""

from collections.abc import Collection

from psycopg import sql

from pagelab.lab.data.bookkeeping import own_query
from pagelab.lab.load.answers import FLOAT_DIGITS, Answer, Answers
from pagelab.lab.meters.counters import flush_statistics
from pagelab.server import Connection
from pagelab.storage import FIRST_USER_OID

# TRUNCATE and REFRESH give a table a new file, and need not count any row.
_TABLES = f"""
    SELECT 'table ' || oid::regclass::text, oid, oid::regclass::text, relfilenode,
        pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid)
    FROM pg_class
    WHERE oid >= {FIRST_USER_OID} AND relkind IN ('r', 'm') AND relispopulated AND relpersistence <> 't'
    ORDER BY 1
"""
# Reading a virtual generated column would run its owner's expression.
_COLUMNS = """
    SELECT attname, atttypid FROM pg_attribute
    WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v' ORDER BY attnum
"""
_DIGEST = sql.SQL("sum(('x' || left(md5({}), 12))::bit(48)::bigint)")
_MOST_COLUMNS_IN_A_SCAN = 90  # A function takes at most 100 arguments.


class TableWatch:
    """Create this before the workload runs, on a server that has just started."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._before = own_query(connection, _TABLES)
        self.names = [name for name, *_ in self._before]

    def answers(self, also: Collection[str]) -> Answers:
        """Digest the tables that have changed, and those named in `also`."""
        flush_statistics(self._connection)
        unchanged = set(self._before)
        return {
            table[0]: self._digest(table[1], table[2])
            for table in own_query(self._connection, _TABLES)
            if table not in unchanged or table[0] in also
        }

    def _digest(self, oid: int, quoted_name: str) -> Answer:
        answer, columns = Answer(is_table=True), own_query(self._connection, _COLUMNS, [oid])
        for start in range(0, max(len(columns), 1), _MOST_COLUMNS_IN_A_SCAN):
            part = columns[start : start + _MOST_COLUMNS_IN_A_SCAN]
            texts = [_as_text(name, type_oid) for name, type_oid in part]
            row = sql.SQL("concat({})").format(sql.SQL(", ").join([sql.Literal(""), *texts]))
            query = sql.SQL("SELECT count(*), {} FROM ONLY {}").format(
                sql.SQL(", ").join(map(_DIGEST.format, [row, *texts])), sql.SQL(quoted_name)
            )
            [(answer.row_count, rows, *digests)] = own_query(self._connection, query)
            answer.rows += int(rows or 0)
            for position, ((name, _), digest) in enumerate(zip(part, digests, strict=True), start):
                answer.columns[position, name] = int(digest or 0)
        return answer


def _as_text(column: str, type_oid: int) -> sql.Composable:
    """Use format(), which calls the output function. A cast could run code of the type's owner."""
    value: sql.Composable = sql.Identifier(column)
    if digits := FLOAT_DIGITS.get(type_oid):
        value = sql.SQL("to_char({}, {})").format(value, f"9.{'9' * (digits - 1)}EEEE")
    return sql.SQL("format('%L', {}) COLLATE \"C\"").format(value)
