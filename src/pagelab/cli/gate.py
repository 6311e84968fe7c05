"""Turn a run's verdicts into an exit status, for CI."""

from typing import TYPE_CHECKING

from pagelab.cli.show import show_notice
from pagelab.errors import PagelabError

if TYPE_CHECKING:
    from pagelab.lab import Run

SLOWER_EXIT_STATUS, UNSURE_EXIT_STATUS = 3, 4


def exit_status(run: "Run", *, fail_on_slower: bool, fail_on_unsure: bool) -> int:
    """Return the status of the gravest finding, and say on stderr why a gate fails."""

    def labels(tone: str) -> str:
        return ", ".join(dict.fromkeys(each.measured_label for each in run.results if each.tone == tone))

    if fail_on_slower and (slower := labels("slower")):
        show_notice(f"--fail-on-slower fails on {slower}.")
        return SLOWER_EXIT_STATUS
    if run.failures:
        return PagelabError.exit_status
    if not run.is_complete and (fail_on_slower or fail_on_unsure):
        show_notice("The run is unfinished, so it passes no gate. Finish it with `pagelab run`.")
        return UNSURE_EXIT_STATUS if fail_on_unsure else PagelabError.exit_status
    if fail_on_unsure and (unsure := labels("unsure")):
        show_notice(f"--fail-on-unsure fails on {unsure}.")
        return UNSURE_EXIT_STATUS
    return 0
