"""Carries roles with their passwords and memberships, and the settings of roles and databases."""

from pagelab.base.units import exact_size, parse_size, setting_number
from pagelab.move.handover import fence
from pagelab.move.sessions import Row, Session
from pagelab.move.state import NAME
from pagelab.server import identifier, literal

_ATTRIBUTES = (
    "rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin, rolreplication, rolbypassrls,"
    " rolconnlimit, rolpassword"
)
_OF_USERS = f"rolname !~ '^pg_' AND rolname <> '{NAME}'"
_ROLES = f"""
    SELECT rolname, shobj_description(oid, 'pg_authid'), {_ATTRIBUTES}, rolvaliduntil::text
    FROM pg_authid WHERE {_OF_USERS}
"""
_MEMBERSHIPS = f"""
    SELECT roleid::regrole::text, member::regrole::text, bool_or(admin_option), {{options}}
    FROM pg_auth_members JOIN pg_authid a ON a.oid = member WHERE {_OF_USERS} GROUP BY 1, 2
"""
_GRANTORS = (
    "SELECT grantor::regrole::text FROM pg_auth_members WHERE roleid = %s::regrole AND member = %s::regrole"
)
_SETTINGS = f"""
    SELECT coalesce(rolname, ''), coalesce(datname, ''), setconfig FROM ({fence.WITHOUT_FENCE}) s
    LEFT JOIN pg_authid a ON a.oid = setrole LEFT JOIN pg_database d ON d.oid = setdatabase
    WHERE setconfig <> '{{}}' AND rolname IS DISTINCT FROM '{NAME}'
"""
_STORE_SETTINGS = """
    UPDATE pg_db_role_setting SET setconfig = %s
    WHERE setrole = coalesce((SELECT oid FROM pg_authid WHERE rolname = %s), 0)
        AND setdatabase = coalesce((SELECT oid FROM pg_database WHERE datname = %s), 0)
"""


def carry_roles(leader: Session, follower: Session, shared_oids: list[int]) -> None:
    with follower.keeping_secrets():
        _carry_names(leader, follower, shared_oids)
        _carry_attributes(leader, follower)
        _carry_memberships(leader, follower)
        _carry_settings(leader, follower)


def drop_roles(leader: Session, follower: Session) -> None:
    """Drop those that the leader no longer has. Call this once the large objects have their new owners."""
    for name in _roles(follower).keys() - _roles(leader).keys():
        follower.run(f"DROP ROLE {identifier(name)}")


def _roles(session: Session) -> dict[str, Row]:
    return {name: tuple(rest) for name, *rest in session.run(_ROLES)}


def _carry_names(leader: Session, follower: Session, shared_oids: list[int]) -> None:
    """Objects belong to an OID, so a role that has taken another's name must not be mistaken for it."""
    query = "SELECT oid, rolname FROM pg_authid"
    wanted, present = leader.mapping(query), follower.mapping(query)
    shared = present.keys() & shared_oids
    renamed = {oid: wanted.get(oid) for oid in shared if wanted.get(oid) != present[oid]}
    in_the_way = {oid for oid, name in present.items() if name in renamed.values()}
    set_aside = {
        oid: f"{NAME}_{oid}" for oid in (*renamed, *in_the_way) if not present[oid].startswith("pg_")
    }
    for oid, name in (*set_aside.items(), *renamed.items()):
        if name and oid in set_aside:
            follower.run("UPDATE pg_authid SET rolname = %s WHERE oid = %s", name, oid)


def _carry_attributes(leader: Session, follower: Session) -> None:
    wanted, present = _roles(leader), _roles(follower)
    for name, (comment, *attributes) in wanted.items():
        if present.get(name) == wanted[name]:
            continue
        if name not in present:
            follower.run(f"CREATE ROLE {identifier(name)}")
        values = ", ".join(["%s"] * len(attributes))
        query = f"UPDATE pg_authid SET ({_ATTRIBUTES}, rolvaliduntil) = ({values}) WHERE rolname = %s"
        follower.run(query, *attributes, name)
        follower.run(f"COMMENT ON ROLE {identifier(name)} IS {literal(comment or '')}")


def _carry_memberships(leader: Session, follower: Session) -> None:
    has_options = follower.version.has_membership_options

    def memberships(session: Session) -> dict[tuple[str, str], Row]:
        options = "bool_or(rolinherit), true"
        if session.version.has_membership_options:
            options = "bool_or(inherit_option), bool_or(set_option)"
        rows = session.run(_MEMBERSHIPS.format(options=options))
        return {(role, member): tuple(flags if has_options else flags[:1]) for role, member, *flags in rows}

    wanted = memberships(leader)
    for (role, member), flags in memberships(follower).items():
        if wanted.get((role, member)) != flags:
            for grantor in follower.column(_GRANTORS, role, member):
                by = f"GRANTED BY {grantor} CASCADE" if has_options else ""
                follower.run(f"REVOKE {role} FROM {member} {by}")
    present = memberships(follower)
    for (role, member), flags in wanted.items():
        if (role, member) not in present:
            options = "WITH ADMIN OPTION" if flags[0] else ""
            if has_options:
                options = "WITH ADMIN {}, INHERIT {}, SET {}".format(*flags)
            follower.run(f"GRANT {role} TO {member} {options}")


def _carry_settings(leader: Session, follower: Session) -> None:
    wanted, present = _settings(leader), _settings(follower)
    changed = [key for key in wanted.keys() | present.keys() if wanted.get(key) != present.get(key)]
    for role, database in changed:
        where = f" IN DATABASE {identifier(database)}" if database else ""
        alter = f"ALTER ROLE {identifier(role) if role else 'ALL'}{where}"
        if settings := wanted.get((role, database)):
            follower.run(f"{alter} SET application_name = ''")  # This makes sure that the row exists.
            follower.run(_STORE_SETTINGS, settings, role, database)
        else:
            follower.run(f"{alter} RESET ALL")
    if changed:
        follower.run(fence.CLOSE)


def _settings(session: Session) -> dict[tuple[str, str], list[str]]:
    """Return the settings by role and database, with sizes in bytes and not in this side's blocks."""
    units = session.mapping(r"SELECT name, unit FROM pg_settings WHERE unit ~ '^\d+kB$'")

    def in_bytes(setting: str) -> str:
        name, _, value = setting.partition("=")
        blocks = setting_number(value) if name in units else None
        return f"{name}={exact_size(blocks * parse_size(units[name]))}" if blocks and blocks > 0 else setting

    return {
        (role, database): list(map(in_bytes, stored)) for role, database, stored in session.run(_SETTINGS)
    }
