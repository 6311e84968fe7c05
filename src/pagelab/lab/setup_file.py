"""Run the user's setup file or dump, through the variant's own psql or pg_restore."""

import codecs
import gzip
import re
import shutil
import subprocess
import zlib
from pathlib import Path

from psycopg import sql

from pagelab.errors import Refused, ServerFailed
from pagelab.files import read_user_text
from pagelab.postgres.processes import clean_environment, dies_with_us, last_lines
from pagelab.postgres.server import Server

_GZIP_MAGIC, _ARCHIVE_MAGIC = b"\x1f\x8b", b"PGDMP"
_ROLE = rb'("(?:[^"]|"")+"|[\w$]+)'
_ROLE_USE = re.compile(
    rb"(?:ALTER .* OWNER TO|(?:ALTER DEFAULT .* )?GRANT .* TO|REVOKE .* FROM|CREATE POLICY .*? TO) %b" % _ROLE
)
_ROLE_CREATION = re.compile(rb"(?i)\bCREATE\s+(?:ROLE|USER|GROUP)\s+%b" % _ROLE)
_READS_ELSEWHERE = re.compile(
    rb"(?i)^\s*(\\(i|ir|include|include_relative|!)\s|\\?copy\s.*\sfrom\s+(?!stdin))"
)
_NOT_ROLES = {"public", "current_user", "current_role", "session_user"}


def readable_form(path: Path, scratch: Path) -> Path:
    """The file itself, or a copy that is unpacked, or recoded from UTF-16."""
    if _head(path).startswith(_GZIP_MAGIC):
        try:
            with gzip.open(path) as packed, (scratch / "unpacked.sql").open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise Refused(f'cannot unpack "{path}"', detail=f"{error}.", hint="Check the file.") from None
        path = scratch / "unpacked.sql"
    if _head(path).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        (scratch / "recoded.sql").write_text(read_user_text(path, "setup file"), encoding="utf-8")
        path = scratch / "recoded.sql"
    return path


def is_self_contained(path: Path) -> bool:
    """Whether the file's content alone decides what it loads, so that the result can be cached."""
    with path.open("rb") as lines:
        return _head(path).startswith(_ARCHIVE_MAGIC) or not any(map(_READS_ELSEWHERE.match, lines))


def run_setup_file(path: Path, server: Server, database: str) -> None:
    command: list[str | Path]
    if _head(path).startswith(_ARCHIVE_MAGIC):
        command = [
            server.bindir / "pg_restore",
            "--no-owner",
            "--no-acl",
            "--no-tablespaces",
            "--exit-on-error",
        ]
        command += ["--no-subscriptions", "-d", server.conninfo(database), path]
    else:
        _create_missing_roles(path, server)
        command = [server.bindir / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-d", server.conninfo(database)]
        command += ["-c", "SELECT setseed(0)", "-f", path]
    # As the caller and not as the server's user: the files that it reads are the caller's.
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=clean_environment(),
        preexec_fn=dies_with_us(),
    )
    if done.returncode != 0:
        said = done.stderr.decode(errors="replace")
        errors = re.search(r"(?ms)^[^\n]*\b(ERROR|FATAL|error):.*", said)
        raise ServerFailed("the setup file failed", detail=last_lines(errors[0] if errors else said, 6))


def _create_missing_roles(path: Path, server: Server) -> None:
    """pg_dump names owners and grantees without creating them."""
    used, created = set(), set()
    with path.open("rb") as lines:
        for line in lines:
            if match := _ROLE_USE.match(line):
                used.add(_role_name(match[1]))
            if b"CREATE" in line.upper():
                created |= {_role_name(name) for name in _ROLE_CREATION.findall(line)}
    with server.connect() as connection:
        existing = {name for (name,) in connection.execute("SELECT rolname FROM pg_roles")}
        for name in sorted(used - created - existing - _NOT_ROLES):
            connection.execute(sql.SQL("CREATE ROLE {}").format(sql.Identifier(name)))


def _role_name(written: bytes) -> str:
    text = written.decode(errors="replace")
    return text[1:-1].replace('""', '"') if text.startswith('"') else text.lower()


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_ARCHIVE_MAGIC))
