"""Decide which results of a finished run to profile, and keep their profiles with it."""

from collections.abc import Sequence

from pagelab.lab.analysis.result_types import Result
from pagelab.lab.analysis.run_summary import summarise
from pagelab.lab.meters.instructions.callgrind import find_valgrind
from pagelab.lab.meters.instructions.choice import INSTALL_HINT
from pagelab.lab.meters.profiling.folded import export_folded
from pagelab.lab.meters.profiling.perf import PerfUnavailable, choose_sampler
from pagelab.lab.rounds.counting import count_functions
from pagelab.lab.rounds.preparation import Workspace
from pagelab.lab.rounds.profile_passes import record_profiles
from pagelab.lab.rounds.server_group import ServerGroup, WorkloadFailed
from pagelab.lab.runs.store import RunStore
from pagelab.lab.study.workload import Workload
from pagelab.progress import Notice, report_progress


def announce_missing_perf() -> None:
    """Warn before the builds and the rounds if perf does not work, so that there is time to install it."""
    try:
        choose_sampler()
    except PerfUnavailable as error:
        report_progress(Notice(str(error)))


def add_profiles(
    store: RunStore, servers: ServerGroup, workspace: Workspace, workloads: list[Workload]
) -> None:
    """Record the profiles that the run lacks. A failure only adds a warning, and the verdicts stand."""
    labels = [variant.label for variant in servers.variants]
    chosen = worth_profiling(summarise(store).results)
    warnings = []
    for workload in workloads:
        label = workload.label
        sides = {
            side for each in chosen if _stored_label(each) == label for side in (each.baseline, each.variant)
        }
        if not sides or store.profile_of(label):
            continue
        if workload.is_counted and not find_valgrind():
            warnings.append(f"{label} has no profile. {INSTALL_HINT}")
            continue
        positions, record = (
            sorted(map(labels.index, sides)),
            count_functions if workload.is_counted else record_profiles,
        )
        try:
            job = workspace.load(servers.variants, workload, store.facts.tunings[label].given)
            recorded = record(servers, job, store.facts.surveys[label], positions)
        except PerfUnavailable as error:
            warnings.append(str(error))
        except WorkloadFailed as failure:
            warnings.append(f'{label} has no profile, as it failed on "{failure.variant}": {failure.cause}')
        else:
            if not workload.is_counted:
                export_folded(recorded, store.directory, label)
            store.add_profile(label, recorded)
    store.facts.profile_warnings = list(dict.fromkeys(warnings))
    store.save_facts()


def _stored_label(result: Result) -> str:
    return result.measured_label if result.is_counted else result.full_label


def worth_profiling(results: Sequence[Result]) -> list[Result]:
    """Choose every result that is not `same`, or else the largest change. A sweep gets one point a pair."""
    ranked = sorted(
        results,
        key=lambda each: (each.tone in ("slower", "faster"), abs(each.change_percent)),
        reverse=True,
    )
    chosen: dict[tuple[str, str, str, bool], Result] = {}
    for result in [each for each in ranked if each.verdict != "same"] or ranked[:1]:
        chosen.setdefault((result.label, result.baseline, result.variant, result.is_counted), result)
    return list(chosen.values())
