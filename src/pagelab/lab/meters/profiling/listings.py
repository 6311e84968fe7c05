"""The machine code of the suspects, read with binutils from the installed binaries.

The servers that were sampled are relinked and lack debug data. But they are made of the same objects, so an
offset within a function is the same instruction in both.
"""

import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pagelab.lab.meters.profiling.perf import run_tool
from pagelab.lab.meters.profiling.recorded import Listing, RecordedInstruction
from pagelab.lab.meters.profiling.samples import function_of
from pagelab.lab.meters.profiling.sources import Sources

Hits = Counter[tuple[str, int]]  # This counts samples by symbol and offset.

_HOTTEST = 4
_LEAST_SHARE_OF_THE_HOTTEST = 0.1
# This matches divisions on x86, Arm, POWER, RISC-V and s390x, and calls of the compiler's division routines.
_DIVISION = re.compile(
    r"([ifsuv]?div|fidiv|x[sv]div|mod[su][wd])[\w.]*(\s|$)|(remu?w?|ds?l?gf?r|d[de]br?)\s|.*<__u?(div|mod)[dt]i3"
)


class _Decoded(NamedTuple):
    address: int
    label: str
    text: str
    samples: int


def has_binutils() -> bool:
    return all(map(shutil.which, ("nm", "objdump", "addr2line")))


def is_division(instruction: str) -> bool:
    return _DIVISION.match(instruction) is not None


class Binary:
    def __init__(self, path: Path) -> None:
        self._path = path

    def listings(self, hits: dict[str, Hits], sources: Sources) -> dict[str, Listing]:
        """Return the listing of each function, except those whose symbols were stripped."""
        chosen = {}
        for function, found in hits.items():
            if function in self._functions or self._names_all_functions:
                code = [line for symbol in self._functions[function] for line in self._decode(symbol, found)]
                chosen[function] = (bool(code), _hottest(code), list(_divisions(code)))
        places = self._places({line.address for _, hot, slow in chosen.values() for line in hot + slow})

        def described(function: str, line: _Decoded) -> RecordedInstruction:
            inner, path, number = places.get(line.address, ("", "", 0))
            return RecordedInstruction(
                address=line.label,
                text=line.text,
                samples=line.samples,
                file=sources.short_name(path),
                line=number,
                source=sources.line(path, number, self._path),
                inlined_from="" if function_of(inner) == function else inner,
            )

        return {
            function: Listing(
                is_present=is_present,
                hottest=[described(function, line) for line in hottest],
                divisions=[described(function, line) for line in divisions],
            )
            for function, (is_present, hottest, divisions) in chosen.items()
        }

    @cached_property
    def _symbol_table(self) -> str:
        return self._read("nm", "--print-size", "--defined-only")

    @property
    def _names_all_functions(self) -> bool:
        return " t " in self._symbol_table

    @cached_property
    def _functions(self) -> dict[str, dict[str, list[range]]]:
        """Map each function to its symbols and their addresses. Static functions can share a symbol."""
        table = self._symbol_table or self._read("nm", "--print-size", "--defined-only", "--dynamic")
        functions: dict[str, dict[str, list[range]]] = defaultdict(dict)
        for start, size, symbol in re.findall(r"(?m)^([0-9a-f]+) ([0-9a-f]+) [tTwW] ([^@\n]+)", table):
            extent = range(int(start, 16), int(start, 16) + int(size, 16))
            functions[function_of(symbol)].setdefault(symbol, []).append(extent)
        return functions

    def _decode(self, symbol: str, hits: Hits) -> list[_Decoded]:
        """Disassemble a symbol. If several have this name, take the one that matches the most samples."""
        candidates = []
        for extent in self._functions[function_of(symbol)][symbol]:
            bounds = f"--start-address={extent.start}", f"--stop-address={extent.stop}"
            printed = self._read("objdump", "--disassemble", "--no-show-raw-insn", *bounds)
            code = []
            for address, text in re.findall(r"(?m)^ *([0-9a-f]+):\t(.*)", printed):
                offset = int(address, 16) - extent.start
                label = f"{symbol}+{offset:#x}"
                code.append(_Decoded(int(address, 16), label, _tidy(text), hits[symbol, offset]))
            candidates.append(code)
        return max(candidates, key=lambda code: sum(line.samples for line in code))

    def _places(self, addresses: Collection[int]) -> dict[int, tuple[str, str, int]]:
        """Return the innermost function, file and line of each address that the debug data covers."""
        if not addresses:
            return {}
        printed = self._read("addr2line", "--addresses", "--functions", *map(hex, addresses), "--exe")
        found = re.findall(r"(?m)^0x([0-9a-f]+)\n(.*)\n(.*):([1-9]\d*)", printed)
        return {int(address, 16): (inner, path, int(line)) for address, inner, path, line in found}

    def _read(self, *command: str) -> str:
        return run_tool([*command, self._path]).stdout


def _hottest(code: list[_Decoded]) -> list[_Decoded]:
    """Return the most sampled instructions, and the one before each, which may be the slow one."""
    ranked = sorted(range(len(code)), key=lambda position: -code[position].samples)[:_HOTTEST]
    least = max(code[ranked[0]].samples * _LEAST_SHARE_OF_THE_HOTTEST, 1) if code else 1
    hot = [position for position in ranked if code[position].samples >= least]
    return [code[position] for position in sorted({*hot, *(position - 1 for position in hot if position)})]


def _divisions(code: list[_Decoded]) -> Iterator[_Decoded]:
    for position, line in enumerate(code):
        if is_division(line.text):
            yield line._replace(samples=sum(each.samples for each in code[position : position + 2]))


def _tidy(instruction: str) -> str:
    """Remove the addresses from an instruction, since they differ in every link order."""
    return " ".join(re.sub(r"\b[0-9a-f]+ (?=<)|@@Base", "", instruction).split())
