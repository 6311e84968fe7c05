"""Find the relations that a workload created, dropped or wrote to, and digest what they hold afterwards."""

from collections.abc import Collection

from psycopg import sql

from pagelab.lab.data.bookkeeping import own_query
from pagelab.lab.load.answers import FLOAT_DIGITS, Answer, Answers, Column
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
# Whether a table has a TOAST table depends on the block size, and the text of a view on the major version.
# Names are fetched as bytes, because those of an SQL_ASCII database need not be valid text.
_RELATIONS = f"""
    SELECT oid, relkind::text::bytea, convert_to(oid::regclass::text, getdatabaseencoding()),
    convert_to(coalesce(pg_get_indexdef(oid), (
        SELECT string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    ), ''), getdatabaseencoding())
    FROM pg_class c
    WHERE oid >= {FIRST_USER_OID} AND relnamespace <> 'pg_toast'::regnamespace AND relpersistence <> 't'
"""
_RELATION_COLUMNS = [Column(name) for name in ("change", "kind", "name", "definition")]
# Reading a virtual generated column would run its owner's expression.
_COLUMNS = """
    SELECT attname, atttypid FROM pg_attribute
    WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v' ORDER BY attnum
"""
_DIGEST = sql.SQL("sum(('x' || left(md5({}), 12))::bit(48)::bigint)")
_NULLS = sql.SQL("sum(num_nulls({}))")
_MOST_COLUMNS_IN_A_SCAN = 90  # A function takes at most 100 arguments.


class TableWatch:
    """Create this before the workload runs, on a server that has just started."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._before = own_query(connection, _TABLES)
        self.names = [name for name, *_ in self._before]
        self._relations_before = set(own_query(connection, _RELATIONS))

    def answers(self, also: Collection[str]) -> Answers:
        """Digest the tables that have changed, and those named in `also`."""
        flush_statistics(self._connection)
        unchanged = set(self._before)
        written_before = {oid: written for _, oid, *_, written in self._before}
        answers = {"the list of created and dropped relations": self._changed_relations()}
        for table in own_query(self._connection, _TABLES):
            name, oid, quoted_name, _, written = table
            if table not in unchanged or name in also:
                answers[name] = self._digest(oid, quoted_name)
                answers[name].counts["rows written"] = written - written_before.get(oid, 0)
        return answers

    def _changed_relations(self) -> Answer:
        answer, before = Answer(), self._relations_before
        after = set(own_query(self._connection, _RELATIONS))
        for change, relations in ((b"created", after - before), (b"dropped", before - after)):
            for _oid, *description in relations:
                answer.add_row(_RELATION_COLUMNS, [change, *description])
        answer.counts["rows"] = answer.row_count
        return answer

    def _digest(self, oid: int, quoted_name: str) -> Answer:
        answer, columns = Answer(is_table=True), own_query(self._connection, _COLUMNS, [oid])
        for start in range(0, max(len(columns), 1), _MOST_COLUMNS_IN_A_SCAN):
            part = columns[start : start + _MOST_COLUMNS_IN_A_SCAN]
            texts = [_as_text(name, type_oid) for name, type_oid in part]
            row = sql.SQL("concat({})").format(sql.SQL(", ").join([sql.Literal(""), *texts]))
            nulls = [_NULLS.format(sql.Identifier(name)) for name, _ in part]
            query = sql.SQL("SELECT count(*), {} FROM ONLY {}").format(
                sql.SQL(", ").join([*map(_DIGEST.format, [row, *texts]), *nulls]), sql.SQL(quoted_name)
            )
            [(answer.row_count, rows, *sums)] = own_query(self._connection, query)
            answer.counts["rows"] = answer.row_count
            answer.rows += int(rows or 0)
            for position, (name, _) in enumerate(part):
                answer.columns[start + position, name] = int(sums[position] or 0)
                answer.counts[f'nulls in column "{name}"'] = sums[len(part) + position] or 0
        return answer


def _as_text(column: str, type_oid: int) -> sql.Composable:
    """Use format(), which calls the output function. A cast could run code of the type's owner."""
    value: sql.Composable = sql.Identifier(column)
    if digits := FLOAT_DIGITS.get(type_oid):
        value = sql.SQL("to_char({}, {})").format(value, f"9.{'9' * (digits - 1)}EEEE")
    return sql.SQL("format('%L', {}) COLLATE \"C\"").format(value)
