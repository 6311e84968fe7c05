"""Compare a suite's result files with its expected files, and find crashes in the server's log."""

import re
from collections import Counter
from pathlib import Path

from pagelab.regress.classification import Classifier, Difference
from pagelab.regress.suites import Suite
from pagelab.regress.transcripts import Script, isolation_output_pairs

_CRASH = re.compile(r"(?m)^.*(?:was terminated by signal|TRAP: |PANIC:  |exited with exit code (?!1$)).*")
_WHAT_RAN = re.compile(r"\n.*(DETAIL:  Failed process was running: .*(?:\n\t.*)*)")
_LOG_PREFIX = re.compile(r"^.*?(?=LOG:  |TRAP: |PANIC:  )(LOG:  )?")


def classify_results(suite: Suite, output: Path, block_size: int) -> list[Difference]:
    classifier = Classifier(suite.name, block_size)
    differences: list[Difference] = []
    for test in suite.tests:
        result = output / "results" / f"{test}.out"
        if not result.exists():
            continue  # The run ended early, which is reported as a crash.
        actual = _text(result)
        expected = _nearest_expected(suite.directory / "expected", test, actual)
        if suite.is_isolation:
            pairs = isolation_output_pairs(expected, actual) if expected != actual else []
        else:
            pairs = Script(_text(suite.directory / "sql" / f"{test}.sql")).output_pairs(expected, actual)
        found = list(classifier.classify(test, pairs))
        if expected != actual and not found:
            remark = "The output differs in how the script is echoed."
            found = [Difference(suite.name, test, 1, remark, "unexplained", ())]
        differences += found
    return differences


def crashes_in(log: str) -> list[str]:
    """Return the crashes that the server reported, ignoring statements and errors that only quote one."""
    crashes = []
    for match in _CRASH.finditer(log):
        if _LOG_PREFIX.match(match[0]) and not re.search(r"^\t|STATEMENT:  |ERROR:  ", match[0]):
            what_ran = _WHAT_RAN.match(log, match.end())
            crashes.append(_LOG_PREFIX.sub("", match[0]) + (f"\n{what_ran[1]}" if what_ran else ""))
    return crashes


def _nearest_expected(directory: Path, test: str, actual: str) -> str:
    """Return the closest of a test's alternative expected files."""
    files = [directory / f"{test}{suffix}.out" for suffix in ("", *(f"_{digit}" for digit in range(10)))]
    choices = [_text(file) for file in files if file.exists()]
    if actual in choices:
        return actual
    lines = Counter(actual.split("\n"))

    def distance(choice: str) -> int:
        expected = Counter(choice.split("\n"))
        return (lines - expected).total() + (expected - lines).total()

    return min(choices, key=distance, default="")


def _text(path: Path) -> str:
    """Read a file so that its bytes compare exactly, even in the tests that are not UTF-8."""
    return path.read_bytes().decode(errors="backslashreplace")
