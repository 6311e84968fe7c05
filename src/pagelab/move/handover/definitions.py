"""Notices every change to the leader that is neither replicated nor carried.

Event triggers hold off most. They miss databases, tablespaces and the configuration, and can be turned off,
so a digest of each definition is saved when a side begins to lead, and compared at the switch.
"""

from contextlib import closing

from pagelab.move.copying.new_server import NO_ARCHIVING
from pagelab.move.replication.publication import TEMPORARY
from pagelab.move.replication.triggers import Trigger, unusual_triggers
from pagelab.move.sessions import Session
from pagelab.move.sides import Side
from pagelab.move.snapshots import stored_tables
from pagelab.move.state import NAME
from pagelab.server import literal

CONFIGURATION = "the configuration's "

# VACUUM, TRUNCATE, REINDEX and REFRESH change these columns. Triggers' modes are looked at apart.
_VOLATILE = "{oid,conindid,tgconstrindid,tgenabled}"
_CATALOGS = (
    "pg_attrdef pg_cast pg_collation pg_constraint pg_conversion pg_default_acl "  # noqa: SIM905
    "pg_event_trigger pg_extension pg_foreign_data_wrapper pg_foreign_server pg_language pg_opclass "
    "pg_operator pg_opfamily pg_policy pg_proc pg_publication pg_publication_rel pg_rewrite "
    "pg_statistic_ext pg_trigger pg_ts_config pg_ts_dict pg_user_mapping".split()
)
_PARTS = (
    *(
        f"SELECT tableoid, oid, (to_jsonb(t) - '{_VOLATILE}'::text[])::text FROM {name} t WHERE oid >= 16384"
        for name in _CATALOGS
    ),
    "SELECT tableoid, oid, ROW(nspowner, nspacl)::text FROM pg_namespace",
    "SELECT tableoid, oid, t::text FROM pg_type t WHERE oid >= 16384 AND typrelid = 0 AND typelem = 0",
    "SELECT 'pg_type'::regclass, enumtypid, t::text FROM pg_enum t",
    """SELECT tableoid, oid, ROW(relkind, relpersistence, relowner, relacl, reloptions, relrowsecurity,
        relforcerowsecurity, relreplident, relpartbound, reltablespace)::text
        FROM pg_class WHERE oid >= 16384 AND relkind <> 't' AND relnamespace <> 'pg_toast'::regnamespace""",
    """SELECT 'pg_class'::regclass, attrelid, string_agg(ROW(attname, atttypid, atttypmod, attnotnull,
        attidentity, attgenerated, attcollation, attacl)::text, '' ORDER BY attnum)
        FROM pg_attribute JOIN pg_class ON oid = attrelid
        WHERE attrelid >= 16384 AND attnum > 0 AND relkind NOT IN ('t', 'i', 'S') GROUP BY attrelid""",
    """SELECT 'pg_class'::regclass, indexrelid, ROW(indrelid, indisunique, indkey, indclass, indexprs,
        indpred, indisclustered)::text FROM pg_index WHERE indexrelid >= 16384""",
    "SELECT 'pg_class'::regclass, seqrelid, t::text FROM pg_sequence t",
    "SELECT 'pg_class'::regclass, ftrelid, t::text FROM pg_foreign_table t",
    "SELECT 'pg_class'::regclass, inhrelid, t::text FROM pg_inherits t",
    """SELECT classoid, objoid, ROW(objsubid, description)::text FROM pg_description
        WHERE objoid >= 16384 AND classoid <> 'pg_largeobject'::regclass""",
)
_OBJECTS = f"""
    SELECT type || ' ' || identity, hashes::text FROM (
        SELECT class, object, sum(hashtextextended(content COLLATE "C", 0)) AS hashes
        FROM ({" UNION ALL ".join(_PARTS)}) parts (class, object, content) GROUP BY 1, 2
    ) objects, pg_identify_object(class, object, 0)
    WHERE identity !~ {literal(TEMPORARY)} AND schema IS DISTINCT FROM 'pg_toast'
"""
# A database that allows no connections cannot be read. Its row's xmin shows that it was opened meanwhile.
_SHARED = f"""
    SELECT name, hashtextextended(string_agg(content, ' ' ORDER BY place) COLLATE "C", 0)::text FROM (
        SELECT format('database "%s"', datname), ROW(oid, datdba, datistemplate, datallowconn, datconnlimit,
            dattablespace, datacl, CASE WHEN NOT datallowconn THEN xmin END)::text, 0 FROM pg_database
        UNION ALL SELECT format('tablespace "%s"', spcname), t::text, 0 FROM pg_tablespace t
        UNION ALL SELECT format('the access to "%s"', parname), paracl::text, 0 FROM pg_parameter_acl
        UNION ALL SELECT format('subscription "%s"', subname), ROW(subenabled, subpublications)::text,
            oid::int8 FROM pg_subscription WHERE subname <> '{NAME}'
        UNION ALL SELECT {literal(CONFIGURATION)} || name, (array_agg(setting ORDER BY seqno DESC))[1], 0
            FROM pg_file_settings WHERE name IS NOT NULL GROUP BY name
        UNION ALL SELECT {literal(CONFIGURATION)} || 'pg_hba.conf', ROW(type, database, user_name, address,
            netmask, auth_method, options)::text, row_number() OVER () FROM pg_hba_file_rules
        UNION ALL SELECT {literal(CONFIGURATION)} || 'pg_ident.conf', ROW(map_name, sys_name,
            pg_username)::text, row_number() OVER () FROM pg_ident_file_mappings
    ) parts (name, content, place) GROUP BY name
"""
_TEMPLATES = (
    "SELECT datname FROM pg_database WHERE datallowconn AND datname <> ALL (%s) AND datconnlimit <> -2"
)


def of_cluster(side: Side) -> dict[str, str]:
    """Return the definitions that belong to no replicated database. Those of a template include its rows."""
    found = side.control.mapping(_SHARED)
    for name in NO_ARCHIVING if side.name == "new" else ():
        found.pop(CONFIGURATION + name, None)
    for template in side.control.column(_TEMPLATES, side.databases):
        with closing(side.another_session(template)) as session:
            found |= of_database(session, unusual_triggers(session))
            tables = [table.name for table in stored_tables(session) if table.is_populated]
            for table in (*tables, "pg_largeobject"):
                stamp = f"SELECT ROW(count(*), sum(xmin::text::int8))::text FROM ONLY {table}"
                found[f'the content of {table} in database "{template}"'] = session.value(stamp)
            for sequence in session.column("SELECT oid::regclass::text FROM pg_class WHERE relkind = 'S'"):
                position = session.value(f"SELECT ROW(last_value, is_called)::text FROM {sequence}")
                found[f'the position of {sequence} in database "{template}"'] = position
    return found


def of_database(session: Session, triggers: list[Trigger]) -> dict[str, str]:
    """`triggers` are the leader's, since the follower's are silenced for now."""
    modes = {f"the mode of trigger {one.name} on {one.table}": one.mode for one in triggers}
    found = session.mapping(_OBJECTS) | modes
    return {f'{name} in database "{session.database}"': digest for name, digest in found.items()}


def of_side(side: Side, leader: Side) -> dict[str, str]:
    found = of_cluster(side)
    for session in side.sessions():
        found |= of_database(session, unusual_triggers(leader.session(session.database)))
    return found


def differences(before: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    """Return what has happened to each definition that is not as it was."""
    return {
        name: "was dropped" if name not in now else "was changed" if name in before else "is new"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    }
