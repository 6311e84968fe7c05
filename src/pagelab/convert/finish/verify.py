"""Has the new server run amcheck and count rows, through temporary functions that are rolled back."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from pagelab.base.units import MB
from pagelab.convert.finish.client_settings import Client
from pagelab.convert.finish.failures import require_lasting
from pagelab.convert.finish.indexes import IndexWork
from pagelab.convert.finish.jobs import Job
from pagelab.convert.finish.sessions import Sessions, transaction
from pagelab.convert.old_cluster.relations import BPCHAR, BTREE, Index, TableGroup
from pagelab.convert.results import described, finding_on
from pagelab.errors import PagelabError
from pagelab.pgdata.majors import major_version
from pagelab.server import Session, StatementFailed, from_hex, hex_of
from pagelab.storage import Relation

_GIN = "gin"
_CREATE_FUNCTIONS = (
    "CREATE FUNCTION pg_temp.check_heap(regclass, bool, bool, text, bigint, bigint,"
    " OUT block bigint, OUT item int, OUT attribute int, OUT message text)"
    " RETURNS SETOF record AS '$libdir/amcheck', 'verify_heapam' LANGUAGE C;"
    " CREATE FUNCTION pg_temp.check_tree(regclass, bool, bool)"
    " RETURNS void AS '$libdir/amcheck', 'bt_index_parent_check' LANGUAGE C STRICT;"
    # SELECT count(*) would have the planner run functions of the table's indexes, as a superuser.
    " CREATE FUNCTION pg_temp.count_rows(regclass, OUT bigint, OUT live bigint, OUT bigint, OUT float8,"
    " OUT bigint, OUT bigint, OUT float8, OUT bigint, OUT float8)"
    " AS '$libdir/pgstattuple', 'pgstattuplebyid_v1_5' LANGUAGE C STRICT"
)
_CREATE_GIN_FUNCTION = (
    "CREATE FUNCTION pg_temp.check_gin(regclass)"
    " RETURNS void AS '$libdir/amcheck', 'gin_index_check' LANGUAGE C STRICT"
)
_COMPLAINT = hex_of("format('Row (%s,%s): %s', block, item, message)")
_CORRUPTION = ("XX001", "XX002")
_STRUCTURE_ONLY = "was checked for its structure only"
# Small relations share a job, up to this many bytes or this many checks.
_JOB_BYTES, _JOB_CHECKS = 16 * MB, 200


class _Check(NamedTuple):
    relation: Relation
    size_bytes: int
    query: str  # It returns a complaint, or raises one.


def verification_jobs(work: IndexWork) -> Iterator[Job]:
    """Yield jobs that raise an error at the first fault. The log lists what cannot be checked in full."""
    checks = []
    for group in (one for owner in work.schema.groups for one in _with_toast(owner)):
        if group.table.path not in work.log.sizes:
            continue
        table_bytes = work.log.sizes[group.table.path].new_bytes
        if _is_plain_heap(work, group):
            checks.append(_Check(group.table, table_bytes, _heap_check(work, group)))
        for index in group.indexes:
            if not _is_checkable(work, index):
                continue
            size_bytes = table_bytes + work.log.sizes[index.relation.path].new_bytes
            if index.runs_user_code:
                writers = list(work.writers_of(index))
                verify = functools.partial(_verify_with_user_code, work, index, writers)
                label = f"Verifying {described(index.relation)}"
                yield Job(label, writers[0], size_bytes, work.calls_users_functions(index), verify)
            else:
                checks.append(_Check(index.relation, size_bytes, _index_check(index, _can_find_rows(index))))
    for batch in _batches(checks):
        label, size_bytes = f"Verifying {described(batch[0].relation)}", sum(one.size_bytes for one in batch)
        yield Job(label, work.clients.anyone, size_bytes, False, functools.partial(_verify, work, batch))


def _batches(checks: list[_Check]) -> Iterator[list[_Check]]:
    batch, batch_bytes = list[_Check](), 0
    for check in sorted(checks, key=lambda one: one.size_bytes, reverse=True):
        batch.append(check)
        batch_bytes += check.size_bytes
        if batch_bytes >= _JOB_BYTES or len(batch) == _JOB_CHECKS:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch


def _verify(work: IndexWork, checks: list[_Check], sessions: Sessions) -> None:
    server = sessions.of(work.clients.anyone)
    with transaction(server, keeps=False):
        server.run(f"{_create_functions(work)}; SAVEPOINT unlocked")
        for relation, _, query in checks:
            try:
                for [complaint] in server.run(f"{query}; ROLLBACK TO unlocked"):
                    raise _fault(relation, from_hex(complaint))
            except StatementFailed as error:
                require_lasting(error, f"verify {described(relation)}")
                raise _fault(relation, error.detail) from None


def _verify_with_user_code(
    work: IndexWork, index: Index, writers: Collection[Client], sessions: Sessions
) -> None:
    """Run amcheck with each writer's settings. A mismatch proves no fault, as a session may have used SET."""

    def check(server: Session, finds_rows: bool) -> None:
        server.run(f"{_create_functions(work)}; {_index_check(index, finds_rows)}")

    work, errors = replace(work, sessions=sessions), []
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
                _note(work, index.relation, _STRUCTURE_ONLY, detail)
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
    elif relation.access_method == _GIN and _checks_gin(work):
        _note(work, relation, _STRUCTURE_ONLY, "amcheck does not compare a GIN index with its table.")
        return True
    elif relation.access_method != BTREE:
        _note(work, relation, "was not checked", f"It is a {relation.access_method} index.")
    else:
        if not _can_find_rows(index):
            _note(work, relation, _STRUCTURE_ONLY, "It has a char(n) key.")
        return True
    return False


def _can_find_rows(index: Index) -> bool:
    """Tell whether heapallindexed is reliable. It can miss char(n) keys that differ in trailing blanks."""
    return index.relation.access_method == BTREE and BPCHAR not in index.key_types


def _checks_gin(work: IndexWork) -> bool:
    return major_version(work.plan.new_server.install.major).checks_gin_indexes


def _create_functions(work: IndexWork) -> str:
    return f"{_CREATE_FUNCTIONS}; {_CREATE_GIN_FUNCTION}" if _checks_gin(work) else _CREATE_FUNCTIONS


def _heap_check(work: IndexWork, group: TableGroup) -> str:
    table = group.table
    call = f"pg_temp.check_heap({table.oid}::oid, true, true, 'none', NULL, NULL)"
    query = f"SELECT {_COMPLAINT} FROM {call} LIMIT 1"
    owner = work.schema.relations.get(table.table_oid or 0, table)
    if owner.is_system and not owner.name.startswith("pg_largeobject"):
        return query  # The new server has changed some catalogs by now.
    rows = work.log.sizes[table.path].rows
    complaint = hex_of(f"format('It counts %s rows, and the old cluster gave {rows}.', live)")
    return f"{query}; SELECT {complaint} FROM pg_temp.count_rows({table.oid}::oid) WHERE live <> {rows}"


def _index_check(index: Index, finds_rows: bool) -> str:
    if index.relation.access_method == _GIN:
        return f"SELECT FROM pg_temp.check_gin({index.relation.oid}::oid)"
    return f"SELECT FROM pg_temp.check_tree({index.relation.oid}::oid, {finds_rows}, false)"


def _note(work: IndexWork, relation: Relation, predicate: str, detail: str) -> None:
    work.log.unverified.append(finding_on(relation, "unverified", predicate, detail))


def _fault(relation: Relation, detail: str) -> PagelabError:
    hint = "There is no new cluster. Run pg_amcheck on the old one: if that is sound, pagelab is at fault."
    return PagelabError(f"the new server finds fault with {described(relation)}", detail=detail, hint=hint)
