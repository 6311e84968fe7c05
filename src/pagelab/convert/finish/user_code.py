"""Lets the functions of an index run as they did for a client, without giving anyone a right.

pagelab's own statements keep a secure search_path, and from PostgreSQL 17 on so do REINDEX and amcheck. A
client's INSERT ran the same functions under the client's search_path. So for the length of one transaction,
the functions that the index calls get that search_path as a SET clause.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from pagelab.convert.finish.clients import Client
from pagelab.convert.finish.sessions import transaction
from pagelab.server import SingleUser, StatementFailed, from_hex, hex_of, identifier, literal
from pagelab.storage import FIRST_USER_OID, Relation

_Result = TypeVar("_Result")

_INTERNAL_LANGUAGE, _C_LANGUAGE = 12, 13
_CALLED_FUNCTIONS = f"""
    WITH used AS (
        SELECT refclassid, refobjid FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = {{}})
    SELECT oid, proowner, prosecdef FROM pg_proc
    WHERE oid >= {FIRST_USER_OID} AND prolang <> {_INTERNAL_LANGUAGE}
    AND NOT EXISTS (SELECT FROM unnest(proconfig) setting WHERE starts_with(setting, 'search_path='))
    AND oid IN (
        SELECT refobjid FROM used WHERE refclassid = 'pg_proc'::regclass
        UNION SELECT oprcode FROM used JOIN pg_operator ON refclassid = tableoid AND refobjid = oid
        UNION SELECT amproc FROM used JOIN pg_opclass c ON refclassid = c.tableoid AND refobjid = c.oid
            JOIN pg_amproc ON amprocfamily = opcfamily
            JOIN pg_proc p ON p.oid = amproc AND p.prolang <> {_C_LANGUAGE}
        UNION SELECT d.refobjid FROM used JOIN pg_constraint c ON contypid = used.refobjid
            JOIN pg_depend d ON classid = c.tableoid AND objid = c.oid AND d.refclassid = 'pg_proc'::regclass)
""".replace("\n", " ")
# Whoever owns one of these in a schema of the search_path can have code run by a name that is not qualified.
_OWNERS_OF_CODE = """
    SELECT proowner, pronamespace FROM pg_proc UNION SELECT oprowner, oprnamespace FROM pg_operator
    UNION SELECT typowner, typnamespace FROM pg_type WHERE typtype = 'd'
    UNION SELECT relowner, relnamespace FROM pg_class WHERE relkind = 'v' OR relrowsecurity
""".replace("\n", " ")


def run_as_client(
    server: SingleUser, client: Client, index: Relation, work: Callable[[], _Result], *, keeps: bool
) -> _Result:
    """Call `work` in a transaction in which the index's functions see the client's search_path.

    The server runs those functions as the table's owner. If other roles have code on that search_path, they
    run as a role without privileges instead; and if they cannot, as the owner with the secure search_path.
    """
    functions = server.run(_CALLED_FUNCTIONS.format(index.oid))
    if functions:
        owner, schemas = owner_of(server, index), _schemas_on(server, client.search_path)
        is_exposed = _has_foreign_code(server, schemas, owner, [role for _, role, _ in functions])
        with suppress(*[StatementFailed] if is_exposed else []), transaction(server, keeps=keeps):
            undo = _lend_search_path(server, [oid for oid, _, _ in functions], client.search_path)
            undo += _drop_privileges(server, functions, schemas, owner) if is_exposed else []
            result = work()
            for statement in undo:
                server.run(statement)
            return result
    with transaction(server, keeps=keeps):
        return work()


def run_as(server: SingleUser, role: int, statement: str, *, returns: str = "void") -> list[list[str]]:
    """Run a statement with a role's privileges, in a transaction that the caller will roll back.

    Code that the statement calls could undo a SET ROLE, but it cannot leave a SECURITY DEFINER function.
    """
    function = f"pg_temp.pagelab_{secrets.token_hex(8)}"
    return server.run(
        "SET LOCAL check_function_bodies = off;"
        f" CREATE FUNCTION {function}() RETURNS {returns} LANGUAGE sql SECURITY DEFINER"
        f" AS {literal(statement)};"
        f" UPDATE pg_proc SET proowner = {role} WHERE oid = '{function}'::regproc;"
        f" SELECT {function}(); RESET search_path; RESET client_encoding"
    )


def owner_of(server: SingleUser, relation: Relation) -> int:
    return int(server.run(f"SELECT relowner FROM pg_class WHERE oid = {relation.oid}")[0][0])


def _schemas_on(server: SingleUser, search_path: str) -> str:
    """Return the OIDs of the schemas on a search_path as an SQL array."""
    rows = server.run(
        "SELECT oid FROM pg_namespace WHERE nspname IN (SELECT unnest(CASE WHEN"
        f" set_config('search_path', {literal(search_path)}, true) IS NOT NULL"
        " THEN current_schemas(false) END))"
    )
    return f"ARRAY[{', '.join(oid for [oid] in rows)}]::oid[]"


def _has_foreign_code(server: SingleUser, schemas: str, owner: int, function_owners: list[str]) -> bool:
    """A role that owns one of the index's functions is not foreign: every ANALYZE runs its code already."""
    return bool(
        server.run(
            f"SELECT 1 FROM ({_OWNERS_OF_CODE}) code (role, schema) WHERE schema = ANY ({schemas})"
            f" AND role NOT IN ({', '.join(function_owners)})"
            f" AND NOT pg_has_role(role, {owner}::oid, 'MEMBER')"
        )
    )


def _lend_search_path(server: SingleUser, functions: list[str], search_path: str) -> list[str]:
    """Return the statements that undo it."""
    chosen, setting = f"WHERE oid IN ({', '.join(functions)})", literal(f"search_path={search_path}")
    server.run(f"UPDATE pg_proc SET proconfig = array_append(proconfig, {setting}) {chosen}")
    return [f"UPDATE pg_proc SET proconfig = nullif(trim_array(proconfig, 1), '{{}}') {chosen}"]


def _drop_privileges(server: SingleUser, functions: list[list[str]], schemas: str, owner: int) -> list[str]:
    """Return the statements that undo it."""
    role, undo = f"pagelab_{secrets.token_hex(8)}", []
    server.run(f"CREATE ROLE {role}")
    for oid, function_owner, is_security_definer in functions:
        if is_security_definer == "f":
            server.run(f"UPDATE pg_proc SET prosecdef = true, proowner = '{role}'::regrole WHERE oid = {oid}")
            undo.append(
                f"UPDATE pg_proc SET prosecdef = false, proowner = {function_owner} WHERE oid = {oid}"
            )
    for [name] in server.run(
        f"SELECT {hex_of('nspname')} FROM pg_namespace WHERE oid = ANY ({schemas})"
        f" AND has_schema_privilege({owner}::oid, oid, 'USAGE')"
        f" AND NOT has_schema_privilege('{role}', oid, 'USAGE')"
    ):
        server.run(f"GRANT USAGE ON SCHEMA {identifier(from_hex(name))} TO {role}")
    return [*undo, f"DROP OWNED BY {role}", f"DROP ROLE {role}"]
