"""Prepare a machine to run rounds: make scratch space, check the settings and load the data."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pagelab.base.accounts import server_account
from pagelab.base.files import digest_of, file_sha256
from pagelab.base.scratch import place_for_servers, scratch_directory
from pagelab.errors import ServerFailed
from pagelab.lab.data.cluster_settings import settings_of_cluster
from pagelab.lab.data.datasets import Template, Templates
from pagelab.lab.data.user_cluster import check_fits
from pagelab.lab.rounds.server_group import Job, WorkloadFailed
from pagelab.lab.statement_log.script import MOST_NEW_SESSIONS, Script, moment_of_data
from pagelab.lab.study.cache_size import cache_bytes
from pagelab.lab.study.settings import Tuner, Tuning
from pagelab.lab.study.variants import Variant
from pagelab.lab.study.workload import StatementLog, Workload
from pagelab.pgdata.control import control_path
from pagelab.progress import Step, report_progress
from pagelab.server import restore_copy

_OWN_SESSIONS = 20


class Workspace:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self._templates = Templates(scratch)
        self._scripts: dict[StatementLog, Script] = {}

    def tune(
        self,
        variants: list[Variant],
        workloads: list[Workload],
        check_names: Callable[[Collection[str]], None] = lambda _: None,
    ) -> dict[str, Tuning]:
        """Work out each workload's settings. `check_names` gets the names that any variant knows."""
        report_progress(Step("Checking the settings"))
        clusters = []
        for variant in variants:
            clusters.append(self.scratch / f"empty-{variant.install.identity}")
            restore_copy(self._templates.empty(variant), clusters[-1], server_account())
            for cluster in {workload.dataset.cluster for workload in workloads} - {""}:
                check_fits(Path(cluster), variant, clusters[-1])
        tuner = Tuner(variants, clusters)
        check_names(tuner.setting_names)
        tunings = {}
        for done, workload in enumerate(workloads):
            report_progress(Step("Checking the settings", done, len(workloads)))
            tunings[workload.label] = tuner.tune(workload, self._cache_bytes(workload, variants[0], tuner))
        return tunings

    def _cache_bytes(self, workload: Workload, baseline: Variant, tuner: Tuner) -> int:
        """Return the size that --memory stands for. A share is one of the baseline's data, on every side."""
        data_bytes = 0
        if "%" in workload.memory:
            settings = tuner.tune(workload).given[0]
            with suppress(ServerFailed):  # `load` fails in the same way, and the run reports that.
                data_bytes = self._templates.loaded(workload.dataset, baseline, settings).data_bytes
        return cache_bytes(workload.memory, data_bytes) if workload.memory else 0

    def load(self, variants: list[Variant], workload: Workload, settings: list[dict[str, str]]) -> Job:
        # A log is read first, since it may be refused and the data takes long to copy.
        script = workload.log and self._script(workload.log, workload.dataset.cluster)
        loaded: list[Template] = []
        for variant, given in zip(variants, settings, strict=True):
            try:
                baseline = next(iter(loaded), None)
                loaded.append(self._templates.loaded(workload.dataset, variant, given, baseline=baseline))
            except ServerFailed as error:
                raise WorkloadFailed(variant.label, error.message, error.detail) from None
        if not script:
            return Job(workload, settings, loaded)
        room = {"max_connections": str(script.sessions_at_once + 2 * MOST_NEW_SESSIONS + _OWN_SESSIONS)}
        return Job(workload, [room | given for given in settings], loaded, script)

    def _script(self, log: StatementLog, cluster: str) -> Script:
        if log not in self._scripts:
            skips = cluster and log.skips_what_is_held
            moment = moment_of_data(log, Path(cluster)) if skips else 0
            self._scripts[log] = Script(log, moment, self.scratch / f"log-{len(self._scripts)}")
        return self._scripts[log]

    def load_again(self, baseline: Variant, job: Job) -> Template:
        """Make the baseline's data a second time, to see what in it differs from load to load."""
        if len({template.directory for template in job.templates}) == 1:
            return job.templates[0]
        try:
            return self._templates.loaded(job.workload.dataset, baseline, job.settings[0], again=True)
        except ServerFailed as error:
            raise WorkloadFailed(baseline.label, error.message, error.detail) from None

    def data_digests(self, workloads: list[Workload]) -> dict[str, Any]:
        """Return digests of the user's cluster and setup files, by their field in `Facts`."""
        datasets = [workload.dataset for workload in workloads]
        cluster = next((dataset.cluster for dataset in datasets if dataset.cluster), "")
        return {
            "cluster": cluster
            and digest_of([file_sha256(Path(control_path(cluster))), settings_of_cluster(Path(cluster))]),
            "setup_file": [self._templates.setup_file(dataset.setup_file)[1] for dataset in datasets],
        }


@contextmanager
def open_workspace(place: Path | None = None) -> Iterator[Workspace]:
    """Yield a workspace on the filesystem of `place`, which by default is in the cache."""
    with scratch_directory(place_for_servers(place)) as scratch:
        yield Workspace(scratch)
