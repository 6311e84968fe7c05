"""Find a log's files and format, and refuse at once a log that cannot be replayed."""

import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pagelab.base.files import digest_of
from pagelab.errors import Refused
from pagelab.lab.statement_log.entries import STATEMENT, TIME, Entry, format_of, line_pattern, read_entries
from pagelab.lab.statement_log.shapes import shape_of
from pagelab.lab.statement_log.times import microseconds_of
from pagelab.lab.study.workload import LogFormat, StatementLog
from pagelab.text.user_files import user_lines

USABLE_LOG = (
    "Set log_min_duration_statement = 0, log_parameter_max_length = -1, log_error_verbosity = default and "
    "lc_messages = C. Use csvlog or jsonlog, or a log_line_prefix with %m, %p, %u and %d."
)

_SUFFIX = re.compile(r"(?i)\.(log|csv|json)(?:[.-]\d+)?(?:\.(?:gz|bz2|xz|lz4|zst))?$")
_RESAVED_CSVLOG = re.compile(rf'(?m)^"?{TIME}"?(?:[;\t]|, )')
_HEAD_CHARACTERS, _STATEMENTS_PREVIEWED = 1 << 16, 2000
_FORMATS: tuple[LogFormat, ...] = ("jsonlog", "csvlog", "stderr")
# These are the defaults of PostgreSQL, Debian and Amazon RDS, and what pgBadger and pgreplay ask for.
_USUAL_PREFIXES = (
    "%m [%p] ",
    "%m [%p] %q%u@%d ",
    "%t:%r:%u@%d:[%p]:",
    "%t [%p]: %quser=%u,db=%d,app=%a,client=%h ",
    "%t [%p]: [%l-1] %quser=%u,db=%d,app=%a,client=%h ",
    "%m|%u|%d|%c|",
)
_MOST_WITHOUT_PARAMETERS = 0.05
_ENOUGH_TO_JUDGE, _QUICK_MILLISECONDS = 10, 5


class Preview(NamedTuple):
    log: StatementLog
    database: str  # The busiest one, or "" if the log names none.


def is_log(path: Path) -> bool:
    if path.is_dir():
        return True
    if not path.is_file() or path.suffix.lower() in (".toml", ".pgbench", ".sql"):
        return False
    return bool(_SUFFIX.search(path.name) or format_of(_head(path)))


def query_texts_error(subject: str) -> Refused:
    return Refused(
        f"{subject} has statements without their values, as pg_stat_statements shows them",
        detail="Which rows the statements reach, and in which transactions, decides what they cost.",
        hint=f"Give the server's log of statements. {USABLE_LOG}",
    )


def preview(paths: Sequence[Path], prefix: str, cluster_settings: Mapping[str, str], zone: str) -> Preview:
    """Check the log's first statements. `prefix` and `zone` are those that the user gave, if any."""
    files = [each for path in paths for each in (sorted(path.iterdir()) if path.is_dir() else [path])]
    stamps = tuple((str(each.absolute()), *_stamp(each)) for each in files if each.is_file())
    of_cluster = filter(None, [cluster_settings.get("log_line_prefix")])
    prefixes = (prefix,) if prefix else (*of_cluster, *_USUAL_PREFIXES)
    subject = f'"{paths[0]}"' + (" and the other logs" if len(paths) > 1 else "")
    return _preview(stamps, prefixes, zone or cluster_settings.get("log_timezone", ""), subject)


def statements_in(log: StatementLog, file: str) -> Iterator[tuple[Entry, re.Match[str]]]:
    for entry in read_entries(Path(file), log.format, log.prefix):
        if entry.severity == "LOG" and (match := STATEMENT.match(entry.message)) and match["text"]:
            yield entry, match


def _stamp(path: Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _head(path: Path) -> str:
    with user_lines(path, "the log") as lines:
        return lines.read(_HEAD_CHARACTERS)


@functools.lru_cache(maxsize=1)
def _preview(
    stamps: tuple[tuple[str, int, int], ...], prefixes: tuple[str, ...], zone: str, subject: str
) -> Preview:
    heads = {file: _head(Path(file)) for file, *_ in stamps}
    # A server that has several destinations writes the same entries to each, so one format is taken.
    for log_format in _FORMATS:
        files = [file for file, head in heads.items() if format_of(head) == log_format]
        prefix = _find_prefix(files, prefixes) if log_format == "stderr" else ""
        log = StatementLog(tuple(files), log_format, prefix, zone, digest_of(stamps))
        if ordered := _in_order(log):
            return _checked(ordered, subject)
    is_a_log = any(map(format_of, heads.values()))
    if not is_a_log and any(map(_RESAVED_CSVLOG.search, heads.values())):
        raise Refused(
            f"{subject} is a csvlog that was saved again with another separator",
            detail="A spreadsheet may also have changed its times and cut its long statements.",
            hint=f"Give the file as the server wrote it, or make a new one. {USABLE_LOG}",
        )
    if not is_a_log and any(re.search(r"\$1\b|\bqueryid\b|total_exec_time", head) for head in heads.values()):
        raise query_texts_error(subject)
    raise Refused(
        f"there are no statements in {subject}"
        if is_a_log and any(re.search(r"\bLOG\b", head) for head in heads.values())
        else f"{subject} is not a PostgreSQL log in English",
        hint=USABLE_LOG,
    )


def _find_prefix(files: list[str], prefixes: tuple[str, ...]) -> str:
    """Return the prefix that fits most of the first statements' lines."""
    lines: list[str] = []
    for file in files:
        with user_lines(Path(file), "the log") as text:
            wanted = filter(
                re.compile(r"^(?!\t).*LOG:  (00000: )?(duration:|statement:|execute) ").match, text
            )
            lines += itertools.islice(wanted, _STATEMENTS_PREVIEWED - len(lines))
    if not lines:
        return prefixes[0]
    fitting = Counter({each: sum(map(bool, map(line_pattern(each).match, lines))) for each in prefixes})
    [(prefix, count)] = fitting.most_common(1)
    if count < len(lines) / 2:
        raise Refused(
            f'the lines of "{files[0]}" do not begin with '
            + (f'"{prefix}"' if len(prefixes) == 1 else "a known prefix"),
            hint=f"Give the server's own with --log-line-prefix. If it has no time or process: {USABLE_LOG}",
        )
    named = line_pattern(prefix).groupindex
    if "time" not in named or not {"pid", "session"} & named.keys():
        raise Refused(f'the log_line_prefix "{prefix}" lacks the time or the process', hint=USABLE_LOG)
    return prefix


def _in_order(log: StatementLog) -> StatementLog | None:
    """Keep the files that have statements, oldest first. The names of rotated files need not sort so."""
    starts: dict[tuple[int, str], str] = {}
    for file in log.files:
        for entry, _ in itertools.islice(statements_in(log, file), 1):
            starts.setdefault(
                (microseconds_of(entry.time, log.zone), entry.session), file
            )  # Copies count once.
    files = tuple(file for _, file in sorted(starts.items()))
    return replace(log, files=files) if files else None


def _checked(log: StatementLog, subject: str) -> Preview:
    statements = (each for file in log.files for each in statements_in(log, file))
    first = [
        (entry, match, shape_of(match["text"]))
        for entry, match in itertools.islice(statements, _STATEMENTS_PREVIEWED)
    ]
    lacking = sum(shape.has_parameters and not entry.detail for entry, match, shape in first if match["name"])
    if lacking > _MOST_WITHOUT_PARAMETERS * len(first):
        raise Refused(
            f"{subject} lacks the parameters of its statements",
            detail=f"{lacking:,} of the first {len(first):,} have none.",
            hint=USABLE_LOG,
        )
    quickest = min(float(match["milliseconds"] or 0) for _, match, _ in first)
    databases = Counter(entry.database for entry, _, _ in first)
    found = replace(
        log,
        writes=any(shape.writes for _, _, shape in first),
        has_whole_seconds="." not in first[0][0].time,
        has_only_slow_statements=len(first) >= _ENOUGH_TO_JUDGE and quickest >= _QUICK_MILLISECONDS,
    )
    return Preview(found, databases.most_common(1)[0][0])
