"""Words a check or a conversion: sizes, findings, and how to start the new cluster or go back."""

import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path

from pagelab.base.accounts import current_account
from pagelab.base.home import home_directory
from pagelab.base.units import exact_size, format_seconds, format_size, short_size
from pagelab.convert import Check, Conversion, Finding, RelationSize, Survey
from pagelab.report.tables.table import Table
from pagelab.server import start_command, stop_command

_MOST_OF_A_KIND = 20
_TABLES, _CHUNKS, _TREES, _OTHER_INDEXES, _REBUILT, _SEQUENCES, _CATALOGS = _GROUPS = (
    "tables",
    "TOAST and large objects",
    "B-trees",
    "GIN and hash indexes",
    "rebuilt indexes",
    "sequences",
    "catalogs",
)


def size_table(survey: Survey) -> Table:
    groups: dict[str, list[RelationSize]] = {name: [] for name in _GROUPS}
    for relation in survey.relations:
        groups[_group_of(relation)].append(relation)
    rows = []
    for name, members in groups.items():
        if members:
            before, after = sum(one.old_bytes for one in members), sum(one.new_bytes for one in members)
            rows.append(
                [
                    name,
                    f"{len(members):,}",
                    format_size(before),
                    "" if name == _REBUILT else format_size(after),
                ]
            )
    sizes = [f"at {exact_size(size)}" for size in (survey.old_block_size, survey.block_size)]
    columns = ["", "relations", *(sizes if sizes[0] != sizes[1] else ["before", "after"])]
    moved = sum(one.moved_values for one in survey.relations)
    notes = [f"Values moved out of line, to make their rows fit: {moved:,}."] if moved else []
    return Table(columns, rows, columns[1:], footnotes=notes)


def _group_of(relation: RelationSize) -> str:
    if relation.is_system:
        return _CHUNKS if relation.name == "pg_largeobject" and relation.rows else _CATALOGS
    if relation.kind == "index":
        carried = _OTHER_INDEXES if relation.access_method in ("gin", "hash") else _TREES
        return _REBUILT if relation.is_rebuilt else carried
    return {"toast table": _CHUNKS, "sequence": _SEQUENCES}.get(relation.kind, _TABLES)


def check_text(check: Check) -> str:
    findings = [*findings_text("warning", check.warnings), *findings_text("blocker", check.blockers)]
    return "\n\n".join([_left_behind_text(check.left_behind), *findings, _verdict_text(check)])


def closing_text(done: Conversion, pagelab: Sequence[str]) -> str:
    warnings = findings_text("warning", [one for one in done.warnings if one.kind != "rebuild"])
    return "\n\n".join(
        [
            _left_behind_text(done.left_behind),
            *warnings,
            *_unverified_text(done.unverified),
            _cutover_text(done, pagelab),
        ]
    )


def with_cutover(done: Conversion, pagelab: Sequence[str]) -> dict[str, object]:
    """Return the JSON object of a conversion, with the commands that start it and go back."""
    cutover = {"commands": commands(done, pagelab), "systemd_unit": systemd_unit(done)}
    return {field.name: getattr(done, field.name) for field in fields(done)} | cutover


def findings_text(label: str, findings: Sequence[Finding]) -> list[str]:
    """Return a paragraph for each finding, up to a limit for each kind."""
    by_kind = defaultdict(list)
    for finding in findings:
        by_kind[finding.kind].append(f"{label}: {finding}")
    paragraphs = []
    for kind, listed in by_kind.items():
        paragraphs += listed[:_MOST_OF_A_KIND]
        if (rest := len(listed) - _MOST_OF_A_KIND) > 0:
            paragraphs.append(f'{rest:,} more of the kind "{kind}". --json lists them all.')
    return paragraphs


def _unverified_text(findings: Sequence[Finding]) -> list[str]:
    lines = [f"{one.reason}. {one.detail}" for one in findings[:_MOST_OF_A_KIND]]
    if rest := len(findings) - len(lines):
        lines.append(f"{rest:,} more. --json lists them all.")
    return ["\n  ".join(["What --verify could not check:", *lines])] if lines else []


def _left_behind_text(losses: Sequence[str]) -> str:
    return "\n  ".join(["Not carried over:", *losses])


def _verdict_text(check: Check) -> str:
    goal, count = f"converting to {exact_size(check.block_size)} blocks", len(check.blockers)
    if count:
        return f"{count:,} {'things block' if count > 1 else 'thing blocks'} {goal}. Nothing was written."
    size, downtime = format_size(check.new_bytes), format_seconds(round(check.downtime_seconds))
    return f"Nothing blocks {goal}: {size}, in about {downtime} of downtime. Nothing was written."


def headline(done: Conversion) -> str:
    checked = ", and amcheck finds no fault" if done.is_verified else ""
    checked += " in what it can check" if done.unverified else ""
    return (
        f"{done.new} is ready: PostgreSQL {done.version} with {exact_size(done.block_size)} blocks, "
        f"checksums {'on' if done.has_checksums else 'off'}. It took {format_seconds(done.seconds)}{checked}."
    )


def commands(done: Conversion, pagelab: Sequence[str]) -> dict[str, str]:
    pg_ctl = [*pagelab, "exec", "pg_ctl"] if done.build else [str(done.bindir / "pg_ctl")]
    words = {
        "start": start_command(pg_ctl, done.new, done.debian_cluster),
        "stop": stop_command(pg_ctl, done.new, done.debian_cluster),
        "convert_back": [*pagelab, "convert", str(done.new), "DIR", *_way_back(done)],
    }
    return {name: shlex.join(command) for name, command in words.items()}


def _way_back(done: Conversion) -> Iterator[str]:
    yield from ("--block-size", short_size(done.old_block_size))
    if done.wal_block_size != done.old_wal_block_size:
        yield from ("--wal-block-size", short_size(done.old_wal_block_size))
    if done.old_bindir:
        yield from ("--bindir", str(done.old_bindir))


def systemd_unit(done: Conversion) -> str:
    if done.build:  # pagelab chooses the build at each start, so that a minor update takes effect.
        user, program = current_account().name, [sys.executable, "-m", "pagelab", "exec", "postgres"]
        home, programs = [f"PAGELAB_HOME={home_directory()}"], [Path(home_directory()), Path(sys.prefix)]
    else:
        user, program, home, programs = done.owner, [str(done.bindir / "postgres")], [], [done.bindir]
    configuration = done.debian_cluster.configuration if done.debian_cluster else done.new
    outside = [
        path for path in (done.new / "pg_wal", *sorted(done.new.glob("pg_tblspc/*"))) if path.is_symlink()
    ]
    mounts = dict.fromkeys([done.new, *(path.resolve() for path in outside), configuration, *programs])
    # The postmaster is protected from the OOM killer. These two make its children give that up.
    environment = [*home, "PG_OOM_ADJUST_FILE=/proc/self/oom_score_adj", "PG_OOM_ADJUST_VALUE=0"]
    # systemd expands variables in a command's arguments, but not in its program.
    arguments = [_unit_word(word).replace("$", "$$") for word in (*program[1:], "-D", configuration)]
    return "\n".join([
        "[Unit]",
        f"Description=PostgreSQL with {exact_size(done.block_size)} blocks",
        "After=network.target",
        f"RequiresMountsFor={' '.join(map(_unit_word, mounts))}",
        "[Service]",
        *(["Type=notify", "TimeoutStartSec=infinity"] if _notifies_systemd(done.bindir) else []),
        f"User={user}",
        f"Environment={' '.join(map(_unit_word, environment))}",
        f"ExecStart={' '.join([_unit_word(program[0]), *arguments])}",
        "ExecReload=/bin/kill -HUP $MAINPID",
        "KillMode=mixed",
        "KillSignal=SIGINT",
        "TimeoutStopSec=infinity",
        "OOMScoreAdjust=-900",
        "OOMPolicy=continue",  # The postmaster recovers from the loss of a child; systemd would stop it.
        "[Install]",
        "WantedBy=multi-user.target",
    ])  # fmt: skip


def _unit_word(path: object) -> str:
    text = str(path).replace("%", "%%")
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return text if shlex.quote(text) == text else f'"{escaped}"'


def _notifies_systemd(bindir: Path) -> bool:
    """Tell whether the server was configured --with-systemd. A package may have come without its headers."""
    for header in bindir.parent.glob("include/**/server/pg_config.h"):
        return re.search(rb"(?m)^#define\s+USE_SYSTEMD\b", header.read_bytes()) is not None
    return b"\0sd_notify\0" in (bindir / "postgres").read_bytes()


def _cutover_text(done: Conversion, pagelab: Sequence[str]) -> str:
    command = commands(done, pagelab)
    start_file = done.config_file.with_name("start.conf")
    how = f': write "manual" in {start_file}' if start_file.exists() else ""
    has_subscriptions = any(one.kind == "subscriptions" for one in done.warnings)
    caveat = " That holds until you enable a subscription." if has_subscriptions else ""
    at_boot = ""
    if registered := done.debian_cluster:
        start = (
            f"It is Debian's cluster {registered}, configured in {registered.configuration}. Start it:\n"
            f"  {command['start']}\n"
        )
        if not registered.starts_at_boot:
            at_boot = (
                f'\nThen write "auto" in {registered.configuration}/start.conf, so that it starts at boot, '
                "and run: systemctl daemon-reload"
            )
    else:
        unit = systemd_unit(done).replace("\n", "\n  ")
        start = (
            f"Start it{'' if done.build else f', as user {done.owner}'}:\n  {command['start']}\n"
            f"Or have systemd do that, with this unit:\n  {unit}\n"
        )
    return (
        f"{start}It has the old cluster's port and socket, so keep that one from starting{how}.{at_boot}\n\n"
        f"To roll back, stop it and start {done.old} as before; that is unchanged.{caveat}\n"
        f"  {command['stop']}\n"
        f"To keep what has been written since, convert back instead:\n  {command['convert_back']}"
    )
