"""Count instructions by running the server under valgrind's tool callgrind.

Each process writes its counts to a file when it ends. A session also does so whenever it calls a marker
function, so one backend can be warmed up and then counted for single operations.
"""

import re
import secrets
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from pagelab.base.scratch import place_for_servers, scratch_directory
from pagelab.lab.load.session import Session
from pagelab.lab.meters.instructions.counter import ANY_FUNCTION, Counts, Function, InstructionCounter
from pagelab.lab.meters.profiling.samples import function_of
from pagelab.server import Server

_MARKER = "pg_conf_load_time"  # Any role may call it, and it never runs in a parallel worker.
# Entering one of these functions turns counting on if it is off, and off if it is on. A stripped server
# exports them all.
_COUNTED = ("PostgresMain", "ParallelWorkerMain", "StartupXLOG")
_DEPEND_ON_THE_CLOCK = ("secure_read", "pgstat_report_stat")
_OPTIONS = (
    "--tool=callgrind",
    "--command-line-only=yes",
    "--quiet",
    "--sigill-diagnostics=yes",
    "--vgdb=no",
    "--read-inline-info=no",
    "--separate-recs=1",
    "--compress-strings=no",
    "--compress-pos=no",
    "--collect-atstart=no",
    *(f"--toggle-collect={name}" for name in (*_COUNTED, *_DEPEND_ON_THE_CLOCK)),
    f"--dump-before={_MARKER}",
)
# From about 2 kB on, glibc copies and fills with one `rep` instruction, which valgrind counts once a byte.
# A page would then seem to cost twenty times what it does.
_NO_REP = ":".join(f"glibc.cpu.x86_rep_{name}_threshold=0x7fffffff" for name in ("movsb", "stosb"))
_MOST_PADDING_BYTES = 4096
_TOTALS = re.compile(r"\ntotals: (\d+)\n")  # This is the last line of a complete file.


def find_valgrind() -> str | None:
    return shutil.which("valgrind")


class CallgrindCounter(InstructionCounter):
    affordable_instructions = 25_000_000

    def __init__(self, server: Server, *, by_function: bool = False) -> None:
        super().__init__(server)
        self._by_function, self._resources = by_function, ExitStack()
        self._directory = self._resources.enter_context(scratch_directory(place_for_servers())) / "counts"
        self._directory.mkdir(mode=0o700)
        server.account.give(self._directory)
        # The string functions take other paths at other addresses. The server copies its environment to the
        # heap, so padding of a random length turns that bias of one side into spread between rounds.
        padding = "x" * secrets.randbelow(_MOST_PADDING_BYTES)
        server.wrapper = [
            *("env", "--unset=DEBUGINFOD_URLS", f"GLIBC_TUNABLES={_NO_REP}", f"PAGELAB_PADDING={padding}"),
            f"TMPDIR={self._directory}",
            *(find_valgrind() or "valgrind", *_OPTIONS),
            f"--callgrind-out-file={str(self._directory).replace('%', '%%')}/process.%p",
        ]

    def read(self, session: Session | None = None) -> Counts:
        if session:
            session.run_unlogged([f"SELECT pg_catalog.{_MARKER}()"])
        counts: Counts = Counter()
        for path in self._directory.glob("process.*"):
            text = path.read_text(errors="replace")
            if totals := _TOTALS.search(text):
                counts.update(
                    counts_by_function(text) if self._by_function else {ANY_FUNCTION: int(totals[1])}
                )
                path.unlink()
        return counts

    def close(self) -> None:
        self._resources.close()


def counts_by_function(text: str) -> Counts:
    """Return each function's own instructions from a file in callgrind's format."""
    counts: Counts = Counter()
    module, function, lines = "", ANY_FUNCTION, iter(text.splitlines())
    for line in lines:
        key, _, value = line.partition("=")
        if key == "ob":
            module = "JIT" if value == "???" else Path(value).name
        elif key == "fn":
            function = Function(f"[{module}]" if value.startswith("0x") else function_of(value), module)
        elif key == "calls":
            next(lines)  # That line has the instructions of the function that is called.
        elif line[:1].isdigit():
            counts[function] += sum(map(int, line.split()[1:]))
    return counts
