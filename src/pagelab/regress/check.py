"""`pagelab builds check`: run PostgreSQL's tests, and find which differences the block size explains."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pagelab.base.accounts import server_account
from pagelab.base.files import make_public_directory, remove_tree
from pagelab.base.home import cache_directory
from pagelab.base.scratch import locked, scratch_directory, work_place
from pagelab.base.units import format_seconds, parse_seconds
from pagelab.build import Spec
from pagelab.errors import Refused, ServerFailed, did_you_mean
from pagelab.pgdata.control import read_format
from pagelab.progress import Progress, Step, report_progress, reporting_to
from pagelab.regress.baseline import BaselineEntry, read_baseline, renew_baseline
from pagelab.regress.classification import Difference
from pagelab.regress.pg_regress import DEFAULT_TIMEOUT_SECONDS, run_suite
from pagelab.regress.suite_results import classify_results, crashes_in
from pagelab.regress.suites import Suite, Suites, ensure_suites
from pagelab.server import Server, create_private_cluster, restore_copy

LOG_NAME = "server.log"

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class SuiteRun:
    name: str
    tests: int  # The number of tests that ran.
    differing_tests: int
    crashes: tuple[str, ...]  # This includes hangs, and anything else that ended the run.


@dataclass(frozen=True)
class Check:
    spec: str
    version: str
    block_size: int
    is_sound: bool
    suites: tuple[SuiteRun, ...]
    differences: tuple[Difference, ...]
    directory: Path  # Holds each suite's output and its server's log, until this build is checked again.


def check_build(
    spec: str | Spec,
    *,
    isolation: bool = False,
    contrib: bool = False,
    only: Sequence[str] = (),
    baseline: str | Path | None = None,
    accept: bool = False,
    timeout: str | float | None = None,
    progress: Progress | None = None,
) -> Check:
    with reporting_to(progress):
        timeout_seconds = DEFAULT_TIMEOUT_SECONDS if timeout is None else parse_seconds(timeout)
        if not timeout_seconds:
            raise Refused("a --timeout of zero would stop every test", hint="Write it like 90s or 10min.")
        if accept and baseline is None:
            raise Refused("--accept needs a file to write to", hint="Add --baseline FILE.")
        accepted = read_baseline(Path(baseline), may_be_new=accept) if baseline else []
        suites = ensure_suites(spec)
        bindir, version = suites.install.bindir, suites.install.version
        only = [only] if isinstance(only, str) else only
        chosen = _choose(suites, only, isolation=isolation, contrib=contrib)
        directory = Path(cache_directory(), "logs", f"check-{suites.tree.name}")
        runs: list[SuiteRun] = []
        differences: list[Difference] = []
        with locked(directory.with_suffix(".lock")), scratch_directory(work_place()) as scratch:
            remove_tree(directory)
            report_progress(Step("Running initdb"))
            create_private_cluster(bindir, scratch / "empty")
            block_size = read_format(scratch / "empty").block_size
            for suite in chosen:
                restore_copy(scratch / "empty", scratch / "data", server_account())
                server = Server(bindir, scratch / "data", suite.settings | suites.spec.settings)
                output = directory / suite.name
                crashes = _run(suite, server, output, timeout_seconds)
                found = classify_results(suite, output, block_size)
                ran = len(list(output.glob("results/*.out")))
                runs.append(SuiteRun(suite.name, ran, len({each.test for each in found}), crashes))
                differences += found

        has_crashed = any(run.crashes for run in runs)
        if baseline and accept and not has_crashed:
            unexplained = [each for each in differences if each.rule == "unexplained"]
            entries = [BaselineEntry.of(each, block_size) for each in unexplained]
            tests = {(suite.name, test) for suite in chosen for test in suite.tests}
            accepted = renew_baseline(Path(baseline), accepted, entries, block_size, tests)
        differences = _with_accepted(differences, accepted, block_size)
        is_sound = not has_crashed and all(each.rule != "unexplained" for each in differences)
        return Check(
            str(suites.spec), version, block_size, is_sound, tuple(runs), tuple(differences), directory
        )


def _choose(suites: Suites, only: Sequence[str], *, isolation: bool, contrib: bool) -> list[Suite]:
    """Select the suites to run. A contrib module's tests depend on each other, so all of them run."""
    scheduled = [suites.regression(), *([suites.isolation()] if isolation else [])]
    modules = suites.contrib() if contrib else []
    if not only:
        return [*scheduled, *modules]
    known = [test for suite in scheduled for test in suite.tests] + [each.directory.name for each in modules]
    if unknown := next((name for name in only if name not in known), None):
        hint = did_you_mean(unknown, known) + "Isolation tests need --isolation, and modules --contrib."
        raise Refused(f'there is no test or module "{unknown}"', hint=hint)
    narrowed = [suite.narrowed(only) for suite in scheduled if set(only) & set(suite.tests)]
    return [*narrowed, *(module for module in modules if module.directory.name in only)]


def _run(suite: Suite, server: Server, output: Path, timeout_seconds: float) -> tuple[str, ...]:
    make_public_directory(output)
    failures = []
    server.start()
    try:
        run_suite(suite, server, output, timeout_seconds=timeout_seconds)
        _shut_down(server, timeout_seconds)
    except ServerFailed as error:
        failures.append("\n".join(filter(None, (error.message, error.detail))))
    finally:
        server.stop(immediate=True)
    (output / LOG_NAME).write_text(server.log(), encoding="utf-8")
    return (*crashes_in(server.log()), *failures)


def _shut_down(server: Server, timeout_seconds: float) -> None:
    """Stop the server, watching for a crash or a hang during shutdown."""
    deadline = time.monotonic() + timeout_seconds
    server.begin_stop()
    while (server.directory / "postmaster.pid").exists() and not crashes_in(server.log()):
        if time.monotonic() > deadline:
            raise ServerFailed(f"the server did not shut down within {format_seconds(timeout_seconds)}")
        time.sleep(_POLL_SECONDS)


def _with_accepted(
    differences: list[Difference], accepted: list[BaselineEntry], block_size: int
) -> list[Difference]:
    identities = {entry.identity for entry in accepted}
    return [
        replace(each, rule="accepted")
        if each.rule == "unexplained" and BaselineEntry.of(each, block_size).identity in identities
        else each
        for each in differences
    ]
