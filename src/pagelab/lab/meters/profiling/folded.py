"""Folded stacks, which flamegraph.pl, inferno and speedscope read."""

import re
from pathlib import Path

from pagelab.base.files import digest_of, make_public_directory, write_atomically
from pagelab.lab.meters.profiling.profile import stacks_of
from pagelab.lab.meters.profiling.recorded import Recorded

FOLDED_DIRECTORY = "profiles"

_LONGEST_NAME = 80


def export_folded(recorded: Recorded, run_directory: Path, workload: str) -> None:
    """Write a file for each side. Its counts are nanoseconds per operation, so any two can be compared."""
    directory = make_public_directory(run_directory / FOLDED_DIRECTORY / _file_name(workload))
    for position, side in recorded["sides"].items():
        stacks = stacks_of(recorded, side)
        lines = (
            f"{stack} {max(round(samples * stacks.seconds_each * 1e9), 1)}\n"
            for stack, samples in sorted(stacks.samples.items())
        )
        write_atomically(directory / f"{position}-{_file_name(side['label'])}.folded", "".join(lines))


def _file_name(label: str) -> str:
    """Return the label if it is safe as a file name, or else its safe characters and a hash."""
    safe = re.sub(r"[^\w=,.+-]+", "-", label, flags=re.ASCII).strip(".-")[:_LONGEST_NAME]
    return label if safe == label else f"{safe}-{digest_of(label)[:6]}".lstrip("-")
