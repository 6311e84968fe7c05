"""What every benchmark shares: builds on demand, and a result printed with the machine it came from."""

import os
import platform
import re
import subprocess
import time
from pathlib import Path

from pagelab.build.builder import ensure_build
from pagelab.report.tables.table import to_markdown


def bindir(spec):
    """The bin directory of a SPEC, built on first use."""
    return Path(ensure_build(spec).bindir)


def seconds_of(command, **options):
    """The time that a command takes. It must succeed."""
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, **options)
    return time.perf_counter() - started


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{model[1] if model else platform.machine()}, {cores} cores, Python {platform.python_version()}"


def publish(table):
    """Print a table as docs/benchmarks.md shows it."""
    print(to_markdown(table))
    print(f"Measured on {machine()}.\n", flush=True)
