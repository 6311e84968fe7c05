"""Convert random clusters, and require that each new server answers as the old one does."""

import argparse
import itertools
import multiprocessing
import os
import re
import sys
import tempfile
import textwrap
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from differential.trial import STAND_INS, prepare_size, run_seed
from pagelab import PagelabError
from pagelab.base.scratch import scratch_directory
from pagelab.geometry import BLOCK_SIZES

_SIZE_NAMES = [f"{size // 1024}k" for size in BLOCK_SIZES if size >= 4096]  # The tables need 4 kB.


def main():
    arguments = _parse_arguments()
    pairs = [arguments.pair] if arguments.pair else list(itertools.permutations(arguments.sizes, 2))
    stand_in = f" --stand-in {arguments.stand_in}" * bool(arguments.stand_in)
    totals, repeats = Counter(), []
    with scratch_directory(Path(tempfile.gettempdir())) as scratch:
        sizes = {name: prepare_size(name, scratch) for name in sorted(set(itertools.chain(*pairs)))}
        tasks = [
            (seed, *(sizes[name] for name in pairs[seed % len(pairs)]), arguments.stand_in)
            for seed in arguments.seeds
        ]
        context = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(arguments.jobs, context, _start_worker) as pool:
            for (seed, old, new, _), verdict in zip(tasks, pool.map(_run_task, tasks), strict=True):
                faults = sorted({fault for fault, _ in verdict.faults})
                label = verdict.outcome or f"FAILED: {', '.join(faults)}"
                totals[label] += 1
                _say(f"seed {seed:<4} {old.name:>3} to {new.name:<3}  {label:<18}  {verdict.note}".rstrip())
                for fault, description in verdict.faults:
                    _say(textwrap.indent(f"{fault}: {description}", "    "))
                if faults:
                    repeats.append(
                        f"scripts/differential --seeds {seed} --pair {old.name},{new.name}{stand_in}"
                    )
    _say(f"\n{len(tasks) - len(repeats)} of {len(tasks)} seeds passed.")
    for label, count in totals.most_common():
        _say(f"{count:>6}  {label}")
    if repeats:
        _say("\n".join(["\nTo repeat a failed seed:", *repeats]))
    return 1 if repeats else 0


def _start_worker():
    def end_with_parent():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    os.setpgrp()  # Ctrl-C then does not reach the worker, which ends its seed and cleans up.


def _run_task(task):
    return run_seed(*task)


def _say(text):
    print(text, flush=True)  # noqa: T201


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/differential", description=__doc__)
    parser.add_argument("--seeds", type=_seeds, default="0-299", help="numbers and ranges, as in 7,20-29")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument(
        "--sizes", type=_sizes, default="4k,8k", help="the seeds take the ordered pairs of these in turn"
    )
    sizes.add_argument("--pair", type=_sizes, metavar="OLD,NEW", help="one pair of sizes for all seeds")
    parser.add_argument("--jobs", type=int, default=1, help="how many seeds run at once")
    parser.add_argument("--stand-in", choices=STAND_INS, help="test the oracle itself, with no conversion")
    arguments = parser.parse_args()
    if arguments.pair and len(arguments.pair) != 2:
        parser.error("--pair takes two sizes, as in 8k,4k")
    if len(set(arguments.sizes)) < 2:
        parser.error("--sizes takes at least two different sizes, as in 4k,8k")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    return arguments


def _seeds(text):
    seeds = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part)
        numbers = match and range(int(match[1]), int(match[2] or match[1]) + 1)
        if not numbers:
            raise argparse.ArgumentTypeError(f'"{part}" is neither a number nor a range such as 0-299')
        seeds += numbers
    return seeds


def _sizes(text):
    for name in text.split(","):
        if name not in _SIZE_NAMES:
            raise argparse.ArgumentTypeError(f'"{name}" is not one of {", ".join(_SIZE_NAMES)}')
    return text.split(",")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except PagelabError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
