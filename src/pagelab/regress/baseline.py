"""Unexplained differences that the user has read and accepted.

An entry holds the whole diff, so it never covers another wrong answer of the same statement.
"""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

from pagelab.base.files import write_json
from pagelab.base.units import MB
from pagelab.errors import Refused
from pagelab.regress.classification import Difference
from pagelab.text.toml_files import Model, validate
from pagelab.text.user_files import read_user_text

BASELINE_VERSION = 1
_MAX_BASELINE_BYTES = 256 * MB


class BaselineEntry(Model):
    block_size: int
    suite: str
    test: str
    statement: str
    diff: tuple[str, ...]
    note: str = ""  # The user may fill this in.

    @classmethod
    def of(cls, difference: Difference, block_size: int) -> "BaselineEntry":
        names = ("suite", "test", "statement", "diff")
        return cls(block_size=block_size, **{name: getattr(difference, name) for name in names})

    @property
    def identity(self) -> tuple[object, ...]:
        return self.block_size, self.suite, self.test, self.statement, self.diff


def read_baseline(path: Path, *, may_be_new: bool) -> list[BaselineEntry]:
    if may_be_new and not path.exists():
        if not path.parent.is_dir():
            raise Refused(f'there is no directory "{path.parent}" for the baseline', hint="Check the path.")
        return []
    hint = "`pagelab builds check SPEC --baseline NEW_FILE --accept` writes one."
    try:
        fields = json.loads(read_user_text(path, "baseline", _MAX_BASELINE_BYTES))
    except json.JSONDecodeError as error:
        raise Refused(f'baseline "{path}" is not valid JSON', detail=f"{error}.", hint=hint) from None
    match fields:
        case {"format_version": int(version)} if version > BASELINE_VERSION:
            raise Refused(f'baseline "{path}" has format_version {version}', hint="Upgrade pagelab.")
        case {"format_version": int(), "accepted": list(entries)} if set(map(type, entries)) <= {dict}:
            return [
                validate(BaselineEntry, entry, f'entry {number} of baseline "{path}"')
                for number, entry in enumerate(entries, 1)
            ]
    raise Refused(
        f'"{path}" is not a baseline',
        detail='A baseline has a "format_version" and a list "accepted".',
        hint=hint,
    )


def renew_baseline(
    path: Path,
    old: list[BaselineEntry],
    found: Iterable[BaselineEntry],
    block_size: int,
    tests: Collection[tuple[str, str]],
) -> list[BaselineEntry]:
    """Replace the entries of the tests that ran at this block size. An entry found again keeps its note."""
    known = {entry.identity: entry for entry in old}
    kept = [each for each in old if each.block_size != block_size or (each.suite, each.test) not in tests]
    entries = [*kept, *{entry.identity: known.get(entry.identity, entry) for entry in found}.values()]
    accepted = [entry.model_dump(mode="json") for entry in entries]
    write_json(path.resolve(), {"format_version": BASELINE_VERSION, "accepted": accepted})
    return entries
