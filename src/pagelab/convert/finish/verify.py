"""Has the new server run amcheck, through temporary functions in transactions that are rolled back."""

import functools
from collections.abc import Iterator

from pagelab.convert.finish.failures import require_lasting
from pagelab.convert.finish.indexes import IndexWork
from pagelab.convert.finish.sessions import transaction
from pagelab.convert.old_cluster.relations import BPCHAR, BTREE, Index, TableGroup
from pagelab.convert.results import described, finding_on
from pagelab.errors import PagelabError
from pagelab.progress import Step, report_progress
from pagelab.server import SingleUser, StatementFailed, from_hex, hex_of
from pagelab.storage import Relation

_CREATE_FUNCTIONS = (
    "CREATE FUNCTION pg_temp.check_heap(regclass, bool, bool, text, bigint, bigint,"
    " OUT block bigint, OUT item int, OUT attribute int, OUT message text)"
    " RETURNS SETOF record AS '$libdir/amcheck', 'verify_heapam' LANGUAGE C;"
    " CREATE FUNCTION pg_temp.check_tree(regclass, bool, bool)"
    " RETURNS void AS '$libdir/amcheck', 'bt_index_parent_check' LANGUAGE C STRICT"
)
_COMPLAINT = hex_of("format('Row (%s,%s): %s', block, item, message)")
_CORRUPTION = ("XX001", "XX002")


def verify_database(work: IndexWork) -> None:
    """Raise an error at the first fault, and list in the log what could not be checked in full."""
    groups = [one for group in work.schema.groups for one in _with_toast(group)]
    groups = [group for group in groups if group.table.path in work.log.sizes]
    indexes = [index for group in groups for index in group.indexes if _is_checkable(work, index)]
    plain = [(group.table, _heap_check(group.table)) for group in groups if _is_plain_heap(work, group)]
    plain += [
        (one.relation, _tree_check(one, _can_find_rows(one))) for one in indexes if not one.runs_user_code
    ]
    others = [index for index in indexes if index.runs_user_code]
    label, total = f'Verifying database "{work.schema.database.name}"', len(plain) + len(others)
    server = work.sessions.of(work.clients.anyone)
    with transaction(server, keeps=False):
        server.run(f"{_CREATE_FUNCTIONS}; SAVEPOINT unlocked")
        for done, (relation, statement) in enumerate(plain):
            report_progress(Step(label, done, total))
            try:
                for [complaint] in server.run(f"{statement}; ROLLBACK TO unlocked"):
                    raise _fault(relation, from_hex(complaint))
            except StatementFailed as error:
                require_lasting(error, f"verify {described(relation)}")
                raise _fault(relation, error.detail) from None
    for done, index in enumerate(others, len(plain)):
        report_progress(Step(label, done, total))
        _verify_with_user_code(work, index)
    for index in indexes:
        if not _can_find_rows(index):
            _note(work, index.relation, "was checked for its structure only", "It has a char(n) key.")


def _verify_with_user_code(work: IndexWork, index: Index) -> None:
    """Run amcheck with each writer's settings. A mismatch proves no fault, as a session may have used SET."""

    def check(server: SingleUser, finds_rows: bool) -> None:
        server.run(f"{_CREATE_FUNCTIONS}; {_tree_check(index, finds_rows)}")

    writers, errors = work.writers_of(index), []
    for finds_rows in (True, False) if _can_find_rows(index) else (False,):
        for client in writers:
            try:
                work.as_client(client, index, functools.partial(check, finds_rows=finds_rows))
            except StatementFailed as error:
                require_lasting(error, f"verify {described(index.relation)}")
                errors.append(error)
                continue
            if errors and not finds_rows:
                detail = f"Its keys cannot be computed again from any role's settings. {errors[0].detail}"
                _note(work, index.relation, "was checked for its structure only", detail)
            return
    if errors[-1].sqlstate in _CORRUPTION:
        raise _fault(index.relation, errors[-1].detail)
    _note(work, index.relation, "was not checked", errors[-1].detail)


def _with_toast(group: TableGroup) -> Iterator[TableGroup]:
    yield group
    if group.toast:
        yield group.toast


def _is_plain_heap(work: IndexWork, group: TableGroup) -> bool:
    if group.table.access_method in ("heap", None):
        return True
    _note(work, group.table, "was not checked", "amcheck refuses a heap under another name.")
    return False


def _is_checkable(work: IndexWork, index: Index) -> bool:
    relation = index.relation
    if not index.is_valid or (relation.path in work.log.unready and not work.log.is_rebuilt(relation)):
        _note(work, relation, "was not checked", "It is not valid.")
    elif relation.access_method != BTREE:
        _note(work, relation, "was not checked", f"It is a {relation.access_method} index.")
    else:
        return True
    return False


def _can_find_rows(index: Index) -> bool:
    """Tell whether heapallindexed is reliable. It can miss char(n) keys that differ in trailing blanks."""
    return BPCHAR not in index.key_types


def _heap_check(table: Relation) -> str:
    call = f"pg_temp.check_heap({table.oid}::oid, true, true, 'none', NULL, NULL)"
    return f"SELECT {_COMPLAINT} FROM {call} LIMIT 1"


def _tree_check(index: Index, finds_rows: bool) -> str:
    return f"SELECT FROM pg_temp.check_tree({index.relation.oid}::oid, {finds_rows}, false)"


def _note(work: IndexWork, relation: Relation, predicate: str, detail: str) -> None:
    work.log.unverified.append(finding_on(relation, "unverified", predicate, detail))


def _fault(relation: Relation, detail: str) -> PagelabError:
    hint = "There is no new cluster. Run pg_amcheck on the old one: if that is sound, pagelab is at fault."
    return PagelabError(f"amcheck finds fault with {described(relation)}", detail=detail, hint=hint)
