"""Open the user's setup file or dump, and check it before any server runs it."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from tempfile import mkdtemp

from pagelab.base.files import digest_of, file_sha256
from pagelab.errors import Refused
from pagelab.text.sql_scanner import script_parts
from pagelab.text.user_files import PZSTD_HINT, as_utf8, read_chunks

_ARCHIVE_MAGIC = b"PGDMP"
_TAR_MAGIC, _TAR_MAGIC_OFFSET = b"ustar", 257
_HEAD_BYTES = 512
# These search strings too, because a statement in a routine's body may be run.
_READS_ELSEWHERE = re.compile(
    rb"(?is)\\(i|ir|include\w*|!|lo_import|getenv)\s|\\set\s[^\n]*`|\\copy\s(?![^\n]*\sstdin)"
    rb"|\bcopy\s.*?\bfrom\s*(program|[e:]?['%]|:\w)|pg_read_\w*file|lo_import|dblink|foreign\s+(table|schema)"
)
_OUTSIDE_TABLESPACE = re.compile(rb"(?is)\bCREATE\s+TABLESPACE\s[^;]*?\bLOCATION\s*(?:E?'|\$\w*\$)([^'$]+)")
_INCLUDE = re.compile(rb"(?m)^\s*\\(?:i|include|(ir|include_relative))[ \t]+(?:'([^'\n]+)'|([^\s;]+))")
# The second form is for a dump whose comments were stripped.
_MARK_OF_A_DUMP = re.compile(
    rb"(?m)^-- PostgreSQL database (cluster )?dump\r?$"
    rb"|^SELECT pg_catalog.set_config\('search_path', '', false"
)
_START_OR_END_OF_A_DUMP = re.compile(rb"(-- PostgreSQL database (?:cluster )?dump)( complete)?\s*")
_CLIENT_ENCODING = re.compile(rb"(?m)^SET client_encoding = '(\w+)';")


@dataclass(frozen=True)
class SetupFile:
    given: Path  # The path that the user gave.
    readable: Path  # The same file, or a copy that is decompressed and in an encoding that psql reads.
    is_archive: bool  # In one of the formats that pg_restore reads.
    is_dump: bool  # Written by pg_dump or pg_dumpall, in any format.
    is_self_contained: bool  # Its content alone decides what it loads, so the loaded data can be cached.
    client_encoding: str = "UTF8"

    @cached_property
    def digest(self) -> str:
        if not self.readable.is_dir():
            return file_sha256(self.readable)
        return digest_of([file_sha256(file) for file in sorted(self.readable.iterdir()) if file.is_file()])


def open_setup_file(path: Path, scratch: Path) -> SetupFile:
    """Refuse a file that cannot be loaded, or that would write outside the lab."""
    if path.is_dir():
        if not (path / "toc.dat").exists():
            raise Refused(
                f'the directory "{path}" is not a dump',
                detail="It has no toc.dat, which pg_dump --format=directory writes.",
                hint="Give a dump or a script. A data directory goes in --from-cluster.",
            )
        return SetupFile(path, path, is_archive=True, is_dump=True, is_self_contained=True)
    readable = _readable_form(path, scratch)
    head = _head(readable, _HEAD_BYTES)
    if head.startswith(_ARCHIVE_MAGIC) or head.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):
        return SetupFile(path, readable, is_archive=True, is_dump=True, is_self_contained=True)
    if not head:
        raise Refused(f'setup file "{path}" is empty', hint="Check whether the program that wrote it failed.")
    if b"\0" in head:
        raise Refused(
            f'setup file "{path}" is neither a script nor a dump',
            detail="It holds binary data, or UTF-16 text without a byte order mark.",
            hint="Give a psql script or a dump. It may be compressed with gzip, bzip2, xz, zstd or lz4. "
            + PZSTD_HINT,
        )
    return _examine_script(path, readable)


def _readable_form(path: Path, scratch: Path) -> Path:
    """Return the file itself where reading changes nothing, so that a large dump is not copied."""
    chunks = as_utf8(read_chunks(path, "setup file"), f'setup file "{path}"')
    first = next(chunks, b"")
    if first and path.is_file() and _head(path, len(first)) == first:
        return path
    copy = Path(mkdtemp(dir=scratch), "setup")
    with copy.open("wb") as file:
        file.writelines(chain([first], chunks))
    return copy


def _examine_script(given: Path, readable: Path) -> SetupFile:
    is_dump, is_self_contained, encoding = False, True, None
    seen = {given.resolve()}
    ends_in_data = False
    unfinished: list[str] = []  # The headers that await their closing comment. pg_dumpall nests them.
    for kind, lines in script_parts(readable):
        if kind == "data":
            ends_in_data = not lines or lines[-1].rstrip() != b"\\."
            continue
        text = b"".join(lines)
        _refuse_outside_tablespaces(text, given, seen)
        is_self_contained = is_self_contained and not _READS_ELSEWHERE.search(text)
        is_dump = is_dump or bool(_MARK_OF_A_DUMP.search(text))
        encoding = encoding or _CLIENT_ENCODING.search(text)
        if comment := _START_OR_END_OF_A_DUMP.fullmatch(text):
            unfinished = unfinished[:-1] if comment[2] else [*unfinished, comment[1].decode()]
    # psql would load the rows that are there, and report success.
    if is_dump and ends_in_data:
        raise Refused(
            f'the dump "{given}" is incomplete',
            detail="It ends in the middle of a table's rows.",
            hint="Copy it again, or check whether pg_dump failed.",
        )
    if unfinished:
        closing = " and ".join(f'"{header} complete"' for header in reversed(unfinished))
        raise Refused(
            f'the dump "{given}" is incomplete',
            detail=f"It lacks {closing}, so rows, indexes or constraints may be missing.",
            hint="Copy it again, or check whether pg_dump failed. If you shortened it on purpose, "
            "add each missing comment at its end, on a line of its own.",
        )
    return SetupFile(
        given,
        readable,
        is_archive=False,
        is_dump=is_dump,
        is_self_contained=is_self_contained,
        client_encoding=encoding[1].decode() if encoding else "UTF8",
    )


def _refuse_outside_tablespaces(text: bytes, script: Path, seen: set[Path]) -> None:
    """Check a part of `script`, and the files that it includes unless they were already `seen`."""
    if tablespace := _OUTSIDE_TABLESPACE.search(text):
        raise Refused(
            f'the setup file would make a tablespace in "{tablespace[1].decode(errors="replace")}"',
            detail="Every variant would write there, outside its throwaway cluster.",
            hint="Dump with --no-tablespaces, or write LOCATION '' to keep it inside the cluster.",
        )
    for is_relative, quoted, bare in _INCLUDE.findall(text):
        included = Path(script.parent if is_relative else ".", os.fsdecode(quoted or bare))
        if os.path.isfile(included) and included.resolve() not in seen:
            seen.add(included.resolve())
            for kind, lines in script_parts(included):
                if kind != "data":
                    _refuse_outside_tablespaces(b"".join(lines), included, seen)


def _head(path: Path, size_bytes: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size_bytes)
