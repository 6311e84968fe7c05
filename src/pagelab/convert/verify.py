"""Has the new server run amcheck, through temporary functions in a transaction that is rolled back."""

from collections.abc import Iterator

from pagelab.convert.results import described
from pagelab.convert.schema import BPCHAR, BTREE, Family, Schema
from pagelab.errors import PagelabError, ServerFailed
from pagelab.postgres.single_user import SingleUser
from pagelab.progress import Progress, Step
from pagelab.storage.relation import Relation

_FUNCTIONS = (
    b"CREATE FUNCTION pg_temp.check_heap(regclass, bool, bool, text, bigint, bigint,"
    b" OUT block bigint, OUT item int, OUT attribute int, OUT message text)"
    b" RETURNS SETOF record AS '$libdir/amcheck', 'verify_heapam' LANGUAGE C",
    b"CREATE FUNCTION pg_temp.check_tree(regclass, bool, bool)"
    b" RETURNS void AS '$libdir/amcheck', 'bt_index_parent_check' LANGUAGE C STRICT",
)
_CHECK_HEAP = (
    b"SELECT pg_catalog.format('Row (%%s,%%s): %%s', block, item, message)"
    b" FROM pg_temp.check_heap(%d::oid, true, true, 'none', NULL, NULL) LIMIT 1"
)
_CHECK_TREE = b"SELECT FROM pg_temp.check_tree(%d::oid, %r, false)"


def verify_database(server: SingleUser, schema: Schema, progress: Progress) -> None:
    checks = [check for family in schema.families for check in _checks(family)]
    for statement in (b"BEGIN", *_FUNCTIONS, b"SAVEPOINT unlocked"):
        server.run(statement)
    for done, (relation, statement) in enumerate(checks):
        progress(Step(f'Verifying database "{schema.database.name}"', done, len(checks)))
        try:
            complaints = server.run(statement + b"; ROLLBACK TO unlocked")
        except ServerFailed as error:
            complaints = [error.detail]
        if complaints:
            raise PagelabError(
                f"amcheck finds fault with {described(relation)}",
                detail=complaints[0],
                hint="There is no new cluster. Run pg_amcheck on the old one: "
                "if that is sound, pagelab is at fault.",
            )
    server.run(b"ROLLBACK")


def _checks(family: Family) -> Iterator[tuple[Relation, bytes]]:
    if family.table.access_method in ("heap", None):  # amcheck refuses a heap under another name.
        yield family.table, _CHECK_HEAP % family.table.oid
    for index in family.indexes:
        if index.is_valid and index.relation.access_method == BTREE:
            # amcheck can miss rows in a sound index whose equal char(n) keys differ in trailing blanks.
            yield index.relation, _CHECK_TREE % (index.relation.oid, BPCHAR not in index.key_types)
    yield from _checks(family.toast) if family.toast else ()
