"""What --setup loads is judged by asking the loaded cluster, with dumps that the real pg_dump wrote."""

import bz2
import gzip
import lzma
import os
import threading
from contextlib import contextmanager

import pytest

from pagelab.base.accounts import server_account
from pagelab.errors import Refused, ServerFailed
from pagelab.lab.data.loading import Setup, load_dataset
from pagelab.lab.data.setup.file import open_setup_file
from pagelab.lab.study.settings import SUPERUSER
from pagelab.lab.study.workload import Dataset
from pagelab.server.copies import restore_copy
from pagelab.server.private_server import Server, create_private_cluster
from support import output_of

ROLES = """
    CREATE ROLE cloud_admin; CREATE ROLE r1; CREATE ROLE r2; CREATE ROLE "Öwner ""x""\";
    CREATE ROLE readers; CREATE ROLE alice; GRANT readers TO alice
"""
SHOP = '''
    CREATE SCHEMA app AUTHORIZATION "Öwner ""x""";
    CREATE TABLE t (id serial PRIMARY KEY, note text CHECK (note <> \'\'));
    INSERT INTO t (note) SELECT E'it''s é;\\n\\\\! exit 1;\\n' || i FROM generate_series(1, 7) i;
    ALTER TABLE t OWNER TO "Öwner ""x""";
    CREATE INDEX ON t (note) TABLESPACE fast;
    CREATE VIEW v AS SELECT * FROM t;
    CREATE FUNCTION f(t) RETURNS int RETURN 1;
    CREATE TRIGGER g BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
    ALTER TABLE t ENABLE ROW LEVEL SECURITY;
    CREATE POLICY p ON t TO r1, r2 USING (id <= 3);
    GRANT SELECT ON t TO PUBLIC;
    ALTER DEFAULT PRIVILEGES FOR ROLE cloud_admin GRANT SELECT ON TABLES TO PUBLIC;
    SELECT lo_from_bytea(4242, 'large')
'''
NOTE = "it's é;\n\\! exit 1;\n7"


@pytest.fixture(scope="module")
def origin(bindir, module_scratch):
    create_private_cluster(bindir("8k"), module_scratch / "origin")
    settings = {"allow_in_place_tablespaces": "on", "fsync": "off"}
    with Server(bindir("8k"), module_scratch / "origin", settings) as server:
        with server.connect() as connection:
            for statement in (ROLES, "CREATE DATABASE shop", "CREATE TABLESPACE fast LOCATION ''"):
                connection.execute(statement)
        with server.connect("shop") as connection:
            connection.execute(SHOP)
        yield server


@pytest.fixture
def dump(origin, scratch):
    def write(*options, program="pg_dump"):
        output_of(origin.bindir / program, *options, "-f", scratch / "dump", "-d", origin.conninfo("shop"))
        return scratch / "dump"

    return write


@pytest.fixture
def load(bindir, module_scratch, scratch):
    """Loads a file or a script's text, and connects to the result."""

    @contextmanager
    def loaded(file, spec="8k"):
        if isinstance(file, str | bytes):
            (scratch / "setup.sql").write_bytes(file.encode() if isinstance(file, str) else file)
            file = scratch / "setup.sql"
        empty = module_scratch / f"empty-{spec}"
        if not empty.exists():
            create_private_cluster(bindir(spec), empty, superuser=SUPERUSER)
        setup = Setup(open_setup_file(file, scratch))
        contents = load_dataset(
            Dataset(),
            bindir(spec),
            scratch / "c",
            {},
            setup,
            lambda to: restore_copy(empty, to, server_account()),
        )
        server = Server(bindir(spec), scratch / "c", {"fsync": "off"}, superuser=SUPERUSER)
        with server, server.connect(contents.database) as connection:
            yield connection

    return loaded


def value(connection, query):
    [(found,)] = connection.execute(query).fetchall()
    return found


def assert_is_the_shop(connection):
    assert value(connection, "SELECT note FROM v WHERE id = 7") == NOTE
    assert value(connection, "SELECT count(*) FROM v") == 7
    assert value(connection, "SELECT lo_get(4242)") == b"large"
    assert value(connection, "SELECT tableowner FROM pg_tables WHERE tablename = 't'") == 'Öwner "x"'
    assert value(connection, "SELECT defaclrole::regrole::text FROM pg_default_acl") == "cloud_admin"
    connection.execute("SET ROLE r2")
    assert value(connection, "SELECT count(*) FROM t") == 3


@pytest.mark.parametrize(
    "options",
    [
        "-Fp",
        "-Fc",
        "-Ft",
        "-Fd",
        "--use-set-session-authorization",
        "--clean",
        "--clean --create",
        "--clean --if-exists --inserts",
        "--compress=zstd",
        "--compress=lz4",
        "--encoding=LATIN1",
    ],
)
def test_each_form_of_pg_dump_loads_the_same_database(dump, load, options):
    with load(dump(*options.split())) as connection:
        assert_is_the_shop(connection)


@pytest.mark.parametrize("options", [[], ["--clean"]])
def test_pg_dumpall_loads_with_its_memberships(dump, load, options):
    with load(dump(*options, program="pg_dumpall")) as connection:
        query = "SELECT grantor::regrole::text FROM pg_auth_members WHERE member = 'alice'::regrole"
        assert value(connection, query) == "postgres"
        assert value(connection, "SELECT current_database()") == "shop"
        assert_is_the_shop(connection)


@pytest.mark.parametrize(
    ("program", "options", "cut_before"),
    [
        ("pg_dump", ["--inserts"], b"INSERT INTO public.t VALUES (4"),
        ("pg_dump", [], b"ALTER TABLE ONLY public.t\n    ADD CONSTRAINT"),
        ("pg_dumpall", [], b'-- Database "shop" dump'),
        ("pg_dumpall", [], b"CREATE INDEX"),
    ],
)
def test_a_shortened_dump_is_refused_until_its_closing_comments_are_added(
    dump, scratch, program, options, cut_before
):
    file = dump(*options, program=program)
    kept = file.read_bytes().partition(cut_before)[0]
    file.write_bytes(kept)
    with pytest.raises(Refused, match="is incomplete") as refusal:
        open_setup_file(file, scratch)
    file.write_bytes(kept + "\n".join(refusal.value.detail.split('"')[1::2]).encode())
    assert open_setup_file(file, scratch).is_dump


@pytest.mark.parametrize("options", ["-Fc", "-Fd", "-Fc --inserts"])
def test_a_role_that_only_the_rows_of_an_archive_name_is_created(origin, scratch, load, options):
    with origin.connect() as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS rr AS SELECT 'alice'::regrole AS r")
    file = scratch / "dump"
    output_of(origin.bindir / "pg_dump", *options.split(), "-f", file, "-d", origin.conninfo())
    with load(file) as connection:
        assert value(connection, "SELECT r::text FROM rr") == "alice"


def test_the_refusal_of_a_file_from_pzstd_names_the_cause(scratch):
    (scratch / "setup").write_bytes(b"\x50\x2a\x4d\x18\4\0\0\0\x16\0\0\0\x28\xb5\x2f\xfd")
    with pytest.raises(Refused) as refusal:
        open_setup_file(scratch / "setup", scratch)
    assert "pzstd starts with a skippable frame" in refusal.value.hint


def test_a_dump_of_the_public_schema_loads(dump, load):
    with load(dump("--schema=public")) as connection:
        assert value(connection, "SELECT count(*) FROM t") == 7


@pytest.mark.wide
def test_a_dump_loads_into_an_older_release(dump, load):
    with load(dump("--clean"), "4k,pg=15") as connection:
        assert_is_the_shop(connection)
    with pytest.raises(ServerFailed, match="A newer pg_dump wrote it"), load(dump("-Fc"), "4k,pg=15"):
        pass


@pytest.mark.parametrize(
    "saved",
    [
        lzma.compress,
        bz2.compress,
        lambda text: gzip.compress(text.decode().replace(";\n\n", ";\r\n\r\n").encode("utf-16")),
        lambda text: b"".join(line for line in text.splitlines(True) if not line.startswith(b"--")),
    ],
    ids=["xz", "bzip2", "gzip of UTF-16", "without comments"],
)
def test_a_dump_loads_however_it_was_saved(dump, load, saved):
    with load(saved(dump("--clean").read_bytes())) as connection:
        assert_is_the_shop(connection)


def test_a_compressed_archive_loads_from_a_pipe(dump, load, scratch):
    os.mkfifo(scratch / "pipe")
    content = gzip.compress(dump("-Fc").read_bytes())
    threading.Thread(target=(scratch / "pipe").write_bytes, args=[content], daemon=True).start()
    with load(scratch / "pipe") as connection:
        assert_is_the_shop(connection)


def test_only_the_harmless_statement_of_a_line_is_left_out(dump, load):
    added = "DROP TABLE public.u; CREATE TABLE public.u AS SELECT 5 AS n;\nDROP POLICY p ON public.t;\n"
    with load(dump().read_text() + added) as connection:
        assert value(connection, "SELECT n FROM u") == 5
        assert value(connection, "SELECT count(*) FROM pg_policy") == 0


def test_a_comment_that_quotes_a_copy_is_only_text(dump, load):
    comment = "COMMENT ON TABLE public.t IS 'Fill it with\nCOPY t FROM stdin;\n';\n"
    text = dump("--schema-only").read_text().replace("CREATE VIEW", comment + "CREATE VIEW")
    with load(text) as connection:
        assert "COPY t FROM stdin;" in value(connection, "SELECT obj_description('t'::regclass)")


def test_a_string_that_quotes_psql_commands_is_loaded_unchanged(load):
    text = "Run\n\\connect shop\n\\ir more.sql\n"
    with load(f"CREATE TABLE t AS SELECT '{text}' AS note;\n") as connection:
        assert value(connection, "SELECT note FROM t") == text


@pytest.mark.parametrize("location", ["'{}'", "E'{}'", "$a${}$a$"])
def test_an_outside_tablespace_is_refused_however_it_is_quoted(scratch, location):
    (scratch / "setup").write_text(f"CREATE TABLESPACE s LOCATION {location.format(scratch)};")
    with pytest.raises(Refused, match="would make a tablespace"):
        open_setup_file(scratch / "setup", scratch)


def test_a_bad_row_in_a_dump_stops_the_load_at_its_line(dump, load):
    text = dump("--clean").read_text().replace("\n4\t", "\nfour\t")
    line = text[: text.index("four\t")].count("\n") + 1
    with pytest.raises(ServerFailed, match=f'line {line} of "setup.sql"') as caught, load(text):
        pass
    assert 'invalid input syntax for type integer: "four"' in caught.value.detail


@pytest.mark.parametrize(
    ("script", "line", "said"),
    [
        ("SELECT 1;\n-- a note\nCREATE TABLE t (\n  a int,\n\n  b itn,\n\n  c int\n);\n", 6, 'type "itn"'),
        ("SELECT 1;\r\n\r\nSELECT\r\n  1 / 0;\r\nSELECT 2;\r\n", 3, "division by zero"),
        ("SELECT 1;\nDROP TABLE gone;\n", 2, 'table "gone" does not exist'),
        ("CREATE TABLE t ();\nGRANT ALL ON t TO late;\nCREATE ROLE late;\n", 2, 'role "late" does not exist'),
        ("\\set ON_ERROR_STOP off\nSELECT x;\n\\set ON_ERROR_STOP on\nSELECT y;\n", 4, 'column "y"'),
        ("SELECT 1;\n\\i missing.sql\n", 2, "No such file"),
        ("SELECT 1;\n\\connect nowhere\n", 2, 'database "nowhere" does not exist'),
        (b"SELECT 1;\nSELECT 'caf\xe9';\n", 2, "invalid byte sequence"),
    ],
)
def test_an_error_names_its_line(load, script, line, said):
    with pytest.raises(ServerFailed) as caught, load(script):
        pass
    assert caught.value.message == f'the setup failed in line {line} of "setup.sql"'
    assert str(caught.value).count(said) == 1


def test_an_error_in_an_included_file_names_that_file(load, scratch):
    (scratch / "more.sql").write_text("\n\nSELECT x;\n")
    with pytest.raises(ServerFailed, match=r'line 3 of "more\.sql"'), load("\\ir more.sql\n"):
        pass


def test_the_command_prints_an_error_once(lab, installed, pagelab):
    (lab / "schema.sql.gz").write_bytes(gzip.compress(b"SELECT 1;\n\nCREATE TABEL t ();\n"))
    for name in ("a.sql", "b.sql"):
        (lab / name).write_text("SELECT 1")
    options = ["--setup", "schema.sql.gz", "--workload", "a.sql", "--workload", "b.sql"]
    done = pagelab("compare", installed, installed, *options, status=1)
    assert (done.stdout + done.stderr).count("syntax error") == 1
    assert 'line 3 of "schema.sql.gz"' in done.stdout


def test_a_recoded_script_finds_the_files_beside_it(load, scratch):
    directory = scratch / "it's here"
    directory.mkdir()
    (directory / "more.sql").write_text("CREATE TABLE t AS SELECT 5 AS n;\nALTER TABLE t OWNER TO bob;\n")
    (directory / "main.sql").write_text("\\! cat\n\\ir 'more.sql'\r\n", "utf-16")
    with load(directory / "main.sql") as connection:
        assert value(connection, "SELECT n FROM t") == 5
        assert value(connection, "SELECT rolsuper FROM pg_roles WHERE rolname = 'bob'") is False


def test_random_is_seeded_again_after_connect(load):
    with load("CREATE DATABASE d;\n\\c d\nCREATE TABLE t AS SELECT random() AS x;\n") as connection:
        connection.execute("SELECT setseed(0)")
        assert value(connection, "SELECT x FROM t") == value(connection, "SELECT random()")


def test_nothing_that_was_loaded_takes_part_in_the_bookkeeping(load):
    script = """
        CREATE TABLE t AS SELECT generate_series(1, 7) AS i;
        CREATE VIEW pg_class AS SELECT 1 AS surprise;
        CREATE FUNCTION fail(oid, int) RETURNS bool LANGUAGE plpgsql AS $$ BEGIN RAISE 'called'; END $$;
        CREATE OPERATOR < (LEFTARG = oid, RIGHTARG = int, FUNCTION = fail);
        CREATE OPERATOR >= (LEFTARG = oid, RIGHTARG = int, FUNCTION = fail);
        ALTER DATABASE postgres SET search_path = public, pg_catalog;
        ALTER DATABASE postgres SET default_transaction_read_only = on;
    """
    with load(script) as connection:
        query = "SELECT (reltuples, relallvisible)::text FROM pg_catalog.pg_class WHERE relname = 't'"
        assert value(connection, query) == "(7,1)"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (gzip.compress(os.urandom(5000))[:-99], "cannot decompress"),
        (lzma.compress(os.urandom(5000))[:-99], "cannot decompress"),
        (b"\x04\x22\x4d\x18 and then no frame", "cannot decompress"),
        (b"\x28\xb5\x2f\xfd and then no frame", "cannot decompress"),
        (b"PK\x03\x04\0\0", "neither a script nor a dump"),
        ("SELECT 1".encode("utf-16")[:-1], "not valid text"),
        (b"\\ir globals.sql\n", "would make a tablespace"),
        (b"-- PostgreSQL database dump\nCOPY t (a) FROM stdin;\n1\n2\n", "is incomplete"),
        (b"", "is empty"),
    ],
    ids=["gzip", "xz", "lz4", "zstd", "zip", "UTF-16", "included tablespace", "cut short", "empty"],
)
def test_what_cannot_be_loaded_is_refused_before_any_server_starts(scratch, content, said):
    (scratch / "globals.sql").write_text(f"\\ir setup\nCREATE TABLESPACE s LOCATION '{scratch}';")
    (scratch / "setup").write_bytes(content)
    with pytest.raises(Refused, match=said):
        open_setup_file(scratch / "setup", scratch)


def test_a_missing_file_and_a_plain_directory_are_refused(scratch):
    with pytest.raises(Refused, match="No such file"):
        open_setup_file(scratch / "typo.sql", scratch)
    with pytest.raises(Refused, match="is not a dump"):
        open_setup_file(scratch, scratch)


def test_two_compressed_files_keep_their_own_content(scratch):
    for name in ("a", "b"):
        (scratch / name).write_bytes(gzip.compress(f"SELECT '{name}'".encode()))
    first, second = (open_setup_file(scratch / name, scratch) for name in ("a", "b"))
    assert (first.readable.read_text(), second.readable.read_text()) == ("SELECT 'a'", "SELECT 'b'")
