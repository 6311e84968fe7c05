"""Fetches the source's configuration through SQL, since its files may lie outside its data or on its host."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from pagelab.base.accounts import server_account
from pagelab.errors import Refused
from pagelab.move.copying.new_server import AUTOMATIC, TEMPORARY_SETTINGS
from pagelab.move.preflight.plan import WAL_LIMIT, Plan
from pagelab.move.sessions import Session
from pagelab.pgdata.config_files import INCLUDES, parse_line, quote_value

_FETCHED = "source-files"
_MOST_INCLUDE_DEPTH = 10
_RULE_INCLUDE = re.compile(rf'\s*({"|".join(INCLUDES)})\s+"?([^"#]*?)"?\s*(?:#.*)?$')
_NAME_LIST = re.compile(r'#.*|"[^"]*"|(?<![^\s,])@"?([^\s,#"]+)"?')
_SSL_FILES = ("ssl_cert_file", "ssl_key_file", "ssl_ca_file", "ssl_crl_file", "ssl_dh_params_file")
_RECOVERY = re.compile(r"primary_conninfo|primary_slot_name|recovery_target\w*|synchronized_standby_slots")


def write_configuration(plan: Plan, copy: Path, wal_limit_before: str | None) -> None:
    """Give the copy the source's files, with their includes written out, as they were before the move."""
    session, settings = plan.source.side.control, plan.source.settings
    own_path = re.compile(rf"(?<![\w.-]){re.escape(settings['data_directory'])}(?![\w.-])")

    def lines_of(path: str) -> Iterator[str]:
        for line in _lines(session, path, is_rules=False):
            is_void = _RECOVERY.fullmatch(parse_line(line)[0])
            yield f"# Of the source: {line}" if is_void else own_path.sub(lambda _: str(copy), line)

    main = list(lines_of(settings["config_file"]))
    final = {
        **dict(session.run("SELECT name, setting FROM pg_settings WHERE source = 'command line'")),
        **_fetch_keys(plan, copy),
        **({"synchronous_standby_names": ""} if settings["synchronous_standby_names"] else {}),
        **plan.request.settings,
    }
    automatic = []
    for line in lines_of(AUTOMATIC):
        name = parse_line(line)[0]
        if name == WAL_LIMIT and wal_limit_before is not None:
            main += [f"{name} = {quote_value(wal_limit_before)}"] if wal_limit_before else []
        elif name in (*TEMPORARY_SETTINGS, *final, "port"):  # What pagelab sets must be able to override it.
            main.append(line)
        else:
            automatic.append(line)
    main += [f"{name} = {quote_value(value)}" for name, value in final.items()]
    files = {
        "postgresql.conf": main,
        AUTOMATIC: automatic,
        "pg_hba.conf": _lines(session, settings["hba_file"], is_rules=True),
        "pg_ident.conf": _lines(session, settings["ident_file"], is_rules=True),
    }
    for name, lines in files.items():
        _write(copy / name, os.fsencode("".join(f"{line}\n" for line in lines)))
    (copy / "postmaster.opts").unlink(missing_ok=True)


def _lines(session: Session, path: str, *, is_rules: bool, depth: int = 0) -> Iterator[str]:
    if depth > _MOST_INCLUDE_DEPTH:
        raise Refused(f'"{path}" on the source is included too deeply', hint="Mend its includes.")

    def beside(name: str) -> str:
        return str(PurePosixPath(path).parent / name)

    def listed_names(token: re.Match[str]) -> str:
        if not token[1]:
            return token[0]
        listed = _lines(session, beside(token[1]), is_rules=True, depth=depth + 1)
        return ",".join(
            name for line in listed for name in re.findall(r'"[^"]*"|[^\s,"]+', line.split("#")[0])
        )

    for line in os.fsdecode(_read(session, path) or b"").splitlines():
        include = _RULE_INCLUDE.match(line)
        directive, target = (include.groups() if include else ("", "")) if is_rules else parse_line(line)
        if directive not in INCLUDES:
            yield _NAME_LIST.sub(listed_names, line) if is_rules else line
            continue
        yield f"# Written out below: {line.strip()}"
        files = [beside(target)]
        if directive == "include_dir":
            names = sorted(session.column("SELECT pg_ls_dir(%s, true, false)", beside(target)))
            files = [
                f"{beside(target)}/{name}" for name in names if name.endswith(".conf") and name[0] != "."
            ]
        for file in files:
            yield from _lines(session, file, is_rules=is_rules, depth=depth + 1)


def _fetch_keys(plan: Plan, copy: Path) -> dict[str, str]:
    """Fetch the certificates and keys that the new server cannot find under their old names."""
    settings, fetched = plan.source.settings, {}
    for setting in _SSL_FILES if settings["ssl"] == "on" else ():
        path = Path(settings[setting])
        content = _read(plan.source.side.control, str(path)) if settings[setting] else None
        is_outside = path.is_absolute() and not path.is_relative_to(settings["data_directory"])
        if content is not None and not (
            is_outside and os.access(path, os.R_OK) and path.read_bytes() == content
        ):
            (copy / _FETCHED).mkdir(0o700, exist_ok=True)
            server_account().give(copy / _FETCHED)
            _write(copy / _FETCHED / setting, content)
            fetched[setting] = str(copy / _FETCHED / setting)
    return fetched


def _read(session: Session, path: str) -> bytes | None:
    content: bytes | None = session.value(
        "SELECT pg_read_binary_file(%s, 0, (pg_stat_file(%s, true)).size, true)", path, path
    )
    return content


def _write(path: Path, content: bytes) -> None:
    path.unlink(missing_ok=True)
    path.touch(0o600)
    path.write_bytes(content)
    server_account().give(path)
