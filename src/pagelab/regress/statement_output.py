"""Split what a statement printed into its messages and its result table."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from pagelab.regress.transcripts import Lines

_RULE = re.compile(r"-+(\+-+)*")
_FOOTER = re.compile(r"\(\d+ rows?\)")
_CONTINUED = re.compile(r"\+(\||$)")
_ERROR = re.compile(r"(?:psql:\S+ )?(?:ERROR|FATAL|PANIC):  (.*)")


@dataclass(frozen=True)
class StatementOutput:
    lines: Lines

    @cached_property
    def _extent(self) -> tuple[int, int] | None:
        """Locate the line under the header, and the footer. Return None unless there is exactly one table."""
        footers = [at for at, line in enumerate(self.lines) if _FOOTER.fullmatch(line)]
        rule = next((at for at, line in enumerate(self.lines) if at and _RULE.fullmatch(line)), None)
        return (rule, footers[0]) if rule and len(footers) == 1 and rule < footers[0] else None

    @property
    def is_table(self) -> bool:
        return self._extent is not None

    @property
    def columns(self) -> list[str]:
        return self.cells(self.lines[self._extent[0] - 1]) if self._extent else []

    @cached_property
    def rows(self) -> list[str]:
        """Return the table's rows. A row that spans several lines is one item."""
        rows: list[str] = []
        is_continued = False
        for line in self.lines[self._extent[0] + 1 : self._extent[1]] if self._extent else ():
            rows.append(f"{rows.pop()}\n{line}" if is_continued else line)
            is_continued = _CONTINUED.search(line) is not None
        return rows

    @property
    def messages(self) -> Lines:
        """Return the lines outside the table."""
        if not self._extent:
            return self.lines
        return self.lines[: self._extent[0] - 1] + self.lines[self._extent[1] + 1 :]

    @property
    def errors(self) -> list[str]:
        return [match[1] for line in self.messages if (match := _ERROR.match(line))]

    def cells(self, row: str) -> list[str]:
        """Split a row by position, since a value may contain a bar. A row that does not align is one cell."""
        assert self._extent
        cuts = [match.start() for match in re.finditer(r"\+", self.lines[self._extent[0]])]
        if "\n" in row or any(row[cut : cut + 1] != "|" for cut in cuts):
            return [row.strip()]
        return [row[after + 1 : before].strip() for after, before in pairwise([-1, *cuts, len(row)])]

    def values(self, positions: list[int]) -> list[list[str]] | None:
        """Return these columns of each row, or None if the rows cannot be split into cells."""
        rows = [self.cells(row) for row in self.rows]
        if any(len(cells) != len(self.columns) for cells in rows):
            return None
        return [[cells[position] for position in positions] for cells in rows]
