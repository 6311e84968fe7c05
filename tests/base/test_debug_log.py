import logging

import pytest
from psycopg import sql

from pagelab.base.debug_log import log_command, log_statement
from pagelab.server.private_server import Server, create_private_cluster


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "pagelab")
    return caplog


@pytest.mark.parametrize(
    "text",
    [
        "ALTER ROLE r PASSWORD 'hush'",
        "create user r encrypted password\n  E'a\\'hush'",
        "ALTER ROLE r PASSWORD $x$a ' hush$x$",
        "ALTER ROLE r PASSWORD /* new */ U&'a'\n'hush'",
        "ALTER ROLE r PASSWORD'hush\\'",
        """CREATE USER MAPPING FOR r SERVER s OPTIONS (user 'r', "password" 'hush')""",
        "CREATE SUBSCRIPTION s CONNECTION 'host=h password=''a hush''' PUBLICATION p",
        "SELECT set_config(E'app.api_key', E'hush', false)",
        "SET app.jwt_secret TO hush",
        "CREATE SERVER s FOREIGN DATA WRAPPER w OPTIONS (secret_access_key 'hush')",
        "host=h password = a*,&hush",
        "host=h sslpassword=a\\ hush",
        "postgresql://r:hush@h/d",
        "postgresql://r@corp:a/b@hush@h/d",
        "postgresql://r:hush-password!@h/d?password=a@hush",
        "postgresql://h/d?user=r&password=hush",
        "https://hush@example.org/postgres.git",
        "--primary_conninfo=user=r password='hush'",
        "--ssl_passphrase_command=echo hush",
        '--app.token="a hush"',
        "PGPASSWORD=hush",
        "ldapbindpasswd=hush",
    ],
)
def test_secrets_never_reach_the_log(log, text):
    log_statement(text)
    log_command(["psql", "-c", text, "--password", "hush", "--last"])
    assert "hush" not in log.text
    assert log.messages[0].startswith(f"statement: {text[:8]}")
    assert log.messages[1].endswith("--last")


@pytest.mark.parametrize(
    "text",
    [
        "SELECT o_key, token FROM t ORDER BY 1",
        "postgresql://r@h:5432/d",
        "--auth=password",
        "file:///pg@main",
    ],
)
def test_other_text_is_logged_whole(log, text):
    log_statement(text)
    assert log.messages == [f"statement: {text}"]


def test_a_servers_command_and_statements_are_logged(log, bindir, scratch):
    create_private_cluster(bindir("8k"), scratch / "c")
    settings = {"primary_conninfo": "user=r password=hush"}
    with Server(bindir("8k"), scratch / "c", settings) as server, server.connect() as connection:
        connection.execute(sql.SQL("CREATE ROLE r PASSWORD {}").format("hush"))
        assert connection.execute("SELECT %s::text", ["hush"]).fetchone() == ("hush",)
        with connection.cursor().copy("COPY (SELECT 1) TO STDOUT") as copy:
            list(copy)
    assert "'--primary_conninfo=user=r password=***'" in log.text
    assert log.messages[-3:] == [
        "statement: CREATE ROLE r PASSWORD ***",
        "statement: SELECT %s::text",
        "statement: COPY (SELECT 1) TO STDOUT",
    ]
    assert "hush" not in log.text


@pytest.mark.parametrize(
    "command", ["--verbose builds add 4k", "builds --verbose add 4k", "builds add 4k --verbose"]
)
def test_verbose_stands_anywhere(home, pagelab, command):
    done = pagelab(*command.split())
    assert "] command: " in done.stderr
    assert "command:" not in done.stdout


@pytest.mark.parametrize("command", ["--verbose exec", "exec --verbose", "exec --build 4k --verbose"])
def test_verbose_before_the_program_of_exec_is_pagelabs(home, pagelab, command):
    assert pagelab(*command.split(), "psql", "--version").stderr.endswith("/bin/psql --version\n")


def test_verbose_after_the_program_of_exec_is_that_programs(home, scratch, pagelab):
    (scratch / "wal").mkdir()
    done = pagelab("exec", "pg_archivecleanup", "--verbose", scratch / "wal", status=2)
    assert "pg_archivecleanup: unrecognized option '--verbose'" in done.stderr
    assert "command:" not in done.stderr


def test_a_value_named_exec_does_not_hide_verbose(empty_home, pagelab):
    assert 'unknown part "exec"' in pagelab("builds", "path", "exec", "--verbose", status=2).stderr


def test_the_log_file_is_private_and_appended_to(home, scratch, pagelab):
    for _ in range(2):
        done = pagelab("exec", "psql", "--version", "password=hush", env={"PAGELAB_LOG": "log"}, cwd=scratch)
        assert done.stderr == ""
    lines = (scratch / "log").read_text().splitlines()
    assert [line.rpartition("/")[2] for line in lines] == ["psql --version 'password=***'"] * 2
    assert (scratch / "log").stat().st_mode & 0o777 == 0o600
    assert (
        "missing/log"
        in pagelab("builds", "list", env={"PAGELAB_LOG": f"{scratch}/missing/log"}, status=1).stderr
    )
