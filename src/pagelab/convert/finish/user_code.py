"""Lets the functions of an index run as they did for a client, without giving anyone a right.

pagelab's own statements keep a secure search_path, and from PostgreSQL 17 on so do REINDEX and amcheck. A
client's INSERT ran the same functions under the client's search_path. So for the length of one transaction,
the functions that the index calls get that search_path as a SET clause.
"""

import re
import secrets
from collections.abc import Callable
from typing import TypeVar

from pagelab.convert.finish.client_settings import Client
from pagelab.convert.finish.sessions import transaction
from pagelab.server import Session, StatementFailed, from_hex, hex_of, identifier, literal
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
# These are the sources of the given functions, and of all functions that they may reach by a name.
_SOURCES = f"""
    WITH RECURSIVE calls (name, function) AS (
        SELECT proname, oid FROM pg_proc WHERE oid >= {FIRST_USER_OID}
        UNION SELECT relname, refobjid FROM pg_class c JOIN pg_rewrite r ON ev_class = c.oid
            JOIN pg_depend ON classid = r.tableoid AND objid = r.oid AND refobjid >= {FIRST_USER_OID}
        UNION SELECT typname, refobjid FROM pg_type t JOIN pg_constraint c ON contypid = t.oid
            JOIN pg_depend ON classid = c.tableoid AND objid = c.oid AND refobjid >= {FIRST_USER_OID}
    ), sources (oid, source) AS NOT MATERIALIZED (
        SELECT oid, lower(coalesce(pg_get_function_sqlbody(oid), prosrc)) FROM pg_proc
    ), reached (oid) AS (
        SELECT unnest(ARRAY[{{}}]::oid[])
        UNION SELECT function FROM reached JOIN sources USING (oid),
            regexp_split_to_table(source, '[^[:word:]]+') word
            JOIN calls ON lower(name) = word COLLATE "C")
    SELECT {hex_of("source")} FROM reached JOIN sources USING (oid)
""".replace("\n", " ")
# These objects run their owner's code when an unqualified name finds them on the search_path.
_NAMED_CODE = """
    SELECT proname, proowner, pronamespace FROM pg_proc
    UNION SELECT oprname, oprowner, oprnamespace FROM pg_operator
    UNION SELECT typname, typowner, typnamespace FROM pg_type WHERE typtype = 'd'
    UNION SELECT relname, relowner, relnamespace FROM pg_class WHERE relkind = 'v' OR relrowsecurity
""".replace("\n", " ")
_INSUFFICIENT_PRIVILEGE = "42501"


def run_as_client(
    server: Session, client: Client, index: Relation, work: Callable[[], _Result], *, keeps: bool
) -> _Result:
    """Call `work` in a transaction in which the index's functions see the client's search_path.

    The server runs those functions as the table's owner. If that path may lead them to another role's code,
    they run as a role without privileges instead.
    """
    if not (functions := called_functions(server, index)):
        with transaction(server, keeps=keeps):
            return work()
    owner, schemas = owner_of(server, index), _schemas_on(server, client.search_path)
    oids = ", ".join(oid for oid, _, _ in functions)
    source = " ".join(from_hex(text) for [text] in server.run(_SOURCES.format(oids)))
    foreign = _foreign_code(server, schemas, owner, [role for _, role, _ in functions], source)
    reason = f'Its functions may call "{foreign}", which another role owns, so they get no privileges.'
    if foreign and re.search(r"exception\s+when", source):
        detail = f"{reason} They catch errors, and so might then compute other keys without saying so."
        raise StatementFailed(_INSUFFICIENT_PRIVILEGE, detail, is_fatal=False)
    try:
        with transaction(server, keeps=keeps):
            undo = _lend_search_path(server, oids, client.search_path)
            undo += _drop_privileges(server, functions, schemas, owner) if foreign else []
            result = work()
            for statement in undo:
                server.run(statement)
            return result
    except StatementFailed as error:
        if foreign and error.sqlstate == _INSUFFICIENT_PRIVILEGE:
            error.detail += f" {reason}"
        raise


def called_functions(server: Session, index: Relation) -> list[list[str]]:
    """Return the OID, the owner and prosecdef of each user-defined function that the index calls."""
    return server.run(_CALLED_FUNCTIONS.format(index.oid))


def run_as(server: Session, role: int, statement: str, *, returns: str = "void") -> list[list[str]]:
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


def owner_of(server: Session, relation: Relation) -> int:
    return int(server.run(f"SELECT relowner FROM pg_class WHERE oid = {relation.oid}")[0][0])


def _schemas_on(server: Session, search_path: str) -> str:
    """Return the OIDs of the schemas on a search_path as an SQL array."""
    rows = server.run(
        "SELECT oid FROM pg_namespace WHERE nspname IN (SELECT unnest(CASE WHEN"
        f" set_config('search_path', {literal(search_path)}, true) IS NOT NULL"
        " THEN current_schemas(false) END))"
    )
    return f"ARRAY[{', '.join(oid for [oid] in rows)}]::oid[]"


def _foreign_code(server: Session, schemas: str, owner: int, function_owners: list[str], source: str) -> str:
    """Name an object on the search_path that `source` may use and whose owner lacks the table owner's rights.

    A role that owns one of the index's functions does not count, since every ANALYZE runs its code already.
    An operator always counts, since IN, CASE and the like use operators without naming them.
    """
    rows = server.run(
        f"SELECT {hex_of('lower(name)')} FROM ({_NAMED_CODE}) code (name, role, schema)"
        f" WHERE schema = ANY ({schemas}) AND role NOT IN ({', '.join(function_owners)})"
        f" AND NOT pg_has_role(role, {owner}::oid, 'MEMBER')"
    )
    words, names = set(re.findall(r"\w+", source, re.ASCII)), (from_hex(name) for [name] in rows)
    return next((name for name in names if name in words or not re.fullmatch(r"\w+", name, re.ASCII)), "")


def _lend_search_path(server: Session, oids: str, search_path: str) -> list[str]:
    """Give the functions a SET clause, and return the statements that take it away again."""
    server.run(
        f"UPDATE pg_proc SET proconfig = array_append(proconfig, {literal(f'search_path={search_path}')})"
        f" WHERE oid IN ({oids})"
    )
    return [f"UPDATE pg_proc SET proconfig = nullif(trim_array(proconfig, 1), '{{}}') WHERE oid IN ({oids})"]


def _drop_privileges(server: Session, functions: list[list[str]], schemas: str, owner: int) -> list[str]:
    """Make the functions run as a new role without privileges, and return the statements that undo that."""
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
