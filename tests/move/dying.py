"""Runs pagelab, and kills it just before or after the first recorded step that it has not died at."""

import os
import signal
import sys
from pathlib import Path

from pagelab.__main__ import main
from pagelab.move.state import Move

DEATHS = Path(sys.argv.pop(1))
record = Move.record


def die_once(moment):
    if moment not in DEATHS.read_text().splitlines():
        DEATHS.write_text(DEATHS.read_text() + moment + "\n")
        os.kill(os.getpid(), signal.SIGKILL)


def record_and_die(move, **changes):
    step = f"{sys.argv[2]} {move.phase} {sorted(changes)} {changes.get('cleaned', '')}"
    die_once(f"before {step}")
    record(move, **changes)
    die_once(f"after {step}")


Move.record = record_and_die
sys.exit(main())
