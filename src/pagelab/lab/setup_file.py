"""Run the user's setup file or dump, through the variant's own psql or pg_restore."""

import gzip
import re
import shutil
import subprocess
import zlib
from collections.abc import Iterator
from pathlib import Path

from psycopg import sql

from pagelab.errors import Refused, ServerFailed
from pagelab.files import digest_of, file_sha256
from pagelab.postgres.processes import clean_environment, dies_with_us, last_lines
from pagelab.postgres.server import Server
from pagelab.user_files import UTF16_MARKS

_GZIP_MAGIC, _ARCHIVE_MAGIC = b"\x1f\x8b", b"PGDMP"
_TAR_MAGIC, _TAR_MAGIC_OFFSET = b"ustar", 257
_ROLE = rb'("(?:[^"]|"")+"|[\w$]+)'
_ROLE_USE = re.compile(
    rb"(?m)^(?:ALTER .* OWNER TO|(?:ALTER DEFAULT .* )?GRANT .* TO|REVOKE .* FROM|CREATE POLICY .*? TO) %b"
    % _ROLE
)
_ROLE_CREATION = re.compile(rb"(?i)\bCREATE\s+(?:ROLE|USER|GROUP)\s+%b" % _ROLE)
_NOT_ROLES = {"public", "current_user", "current_role", "session_user"}
_READS_ELSEWHERE = re.compile(
    rb"(?is)\\(i|ir|include\w*|!|lo_import|getenv)\s|\\set\s[^\n]*`|\\copy\s(?![^\n]*\sstdin)"
    rb"|\bcopy\s.*?\bfrom\s*(program|[e:]?['%]|:\w)|pg_read_\w*file|lo_import|dblink|foreign\s+(table|schema)"
)
_OUTSIDE_TABLESPACE = re.compile(rb"(?is)\bCREATE\s+TABLESPACE\s.*?\bLOCATION\s*'([^']+)'")
_COPY_DATA_FOLLOWS = re.compile(rb"(?is)\bcopy\s.*\bfrom\s+stdin\b")


def readable_form(path: Path, scratch: Path) -> Path:
    """The file itself, or a copy that is unpacked, or recoded from UTF-16."""
    if path.is_dir():
        return path
    if _head(path).startswith(_GZIP_MAGIC):
        try:
            with gzip.open(path) as packed, (scratch / "unpacked.sql").open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise Refused(f'cannot unpack "{path}"', detail=f"{error}.", hint="Check the file.") from None
        path = scratch / "unpacked.sql"
    if _head(path).startswith(UTF16_MARKS):
        try:
            with (
                path.open(encoding="utf-16") as wide,
                open(scratch / "recoded.sql", "w", encoding="utf-8") as out,
            ):
                shutil.copyfileobj(wide, out)
        except UnicodeError:
            raise Refused(f'setup file "{path}" is broken UTF-16', hint="Save it as UTF-8.") from None
        path = scratch / "recoded.sql"
    return path


def content_digest(path: Path) -> str:
    return digest_of(list(map(file_sha256, sorted(path.iterdir())))) if path.is_dir() else file_sha256(path)


def examine(path: Path) -> bool:
    """Refuse a file that would write outside the lab. True if its content alone decides what it loads."""
    is_self_contained = True
    for statement in () if _is_archive(path) else _statements(path):
        if tablespace := _OUTSIDE_TABLESPACE.search(statement):
            raise Refused(
                f'the setup file would make a tablespace in "{tablespace[1].decode(errors="replace")}"',
                detail="Every variant would write there, outside its throwaway cluster.",
                hint="Dump with --no-tablespaces, or write LOCATION '' to keep it inside the cluster.",
            )
        is_self_contained = is_self_contained and not _READS_ELSEWHERE.search(statement)
    return is_self_contained


def run_setup_file(path: Path, server: Server, database: str) -> None:
    command: list[str | Path]
    if _is_archive(path):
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
    used: set[str] = set()
    created: set[str] = set()
    for statement in _statements(path):
        used |= set(map(_role_name, _ROLE_USE.findall(statement)))
        created |= set(map(_role_name, _ROLE_CREATION.findall(statement)))
    with server.connect() as connection:
        existing = {name for (name,) in connection.execute("SELECT rolname FROM pg_roles")}
        for name in sorted(used - created - existing - _NOT_ROLES):
            connection.execute(sql.SQL("CREATE ROLE {}").format(sql.Identifier(name)))


def _role_name(written: bytes) -> str:
    text = written.decode(errors="replace")
    return text[1:-1].replace('""', '"') if text.startswith('"') else text.lower()


def _statements(path: Path) -> Iterator[bytes]:
    """Roughly: runs of lines up to one that ends in a semicolon. COPY's data is passed over."""
    gathered = bytearray()
    with path.open("rb") as lines:
        for line in lines:
            gathered += line
            if line.rstrip().endswith(b";"):
                yield bytes(gathered)
                if _COPY_DATA_FOLLOWS.search(gathered) and b"\n\\." not in gathered:
                    next((row for row in lines if row.rstrip() == b"\\."), None)
                gathered.clear()
    yield bytes(gathered)


def _is_archive(path: Path) -> bool:
    """One of pg_dump's formats that pg_restore reads."""
    return path.is_dir() or _head(path).startswith(_ARCHIVE_MAGIC) or _head(path).endswith(_TAR_MAGIC)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_TAR_MAGIC_OFFSET + len(_TAR_MAGIC))
