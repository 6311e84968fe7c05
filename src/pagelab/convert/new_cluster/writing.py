"""Writes the new cluster from a plan without blockers, or a small scratch cluster to rehearse on."""

import json
import tempfile
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from pagelab.base.scratch import scratch_directory
from pagelab.convert.config.translation import Configuration
from pagelab.convert.finish import finish_cluster, tables_to_alter
from pagelab.convert.new_cluster import skeleton
from pagelab.convert.new_cluster.other_files import copy_other_files
from pagelab.convert.new_cluster.staging import Staging, staged, synced_at_end
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.convert.pages.sample import TABLE_BYTES, Sample, choose_sample
from pagelab.convert.plan import Plan
from pagelab.convert.results import Blocked, Finding
from pagelab.errors import PagelabError, from_os_error
from pagelab.progress import Step, report_progress
from pagelab.registry.clusters import MARKER, marker_for, remember_cluster
from pagelab.storage.rewrite import Files, compile_remaining_kernels

# With one of these blockers a rehearsal would only fail for the same reason again, in less clear words.
_KEEP_SERVER_FROM_WORKING = (
    "feature",
    "file",
    "invalid-database",
    "library",
    "locale",
    "prepared-transaction",
    "setting",
)


def write_cluster(plan: Plan, new: Path, configuration: Configuration) -> RelationLog:
    places, ownership, relation_log = plan.places, skeleton.ownership_of(plan.request.old), RelationLog()
    try:
        with staged(new, ownership, places.version_directory, places.tablespaces, places.wal) as staging:
            with synced_at_end(staging, places.outside):
                with closing(_fill(staging, plan, configuration, relation_log, None)) as blockers:
                    if blocker := next(blockers, None):
                        raise Blocked([blocker])
                skeleton.write_configuration(staging, configuration.files)
                if build := plan.target.install.build:
                    marker = json.dumps(marker_for(build), indent=2) + "\n"
                    ownership.write(staging.path / MARKER, marker.encode())
                report_progress(Step("Syncing to disk"))
            plan.old.directory.require_unchanged()
            staging.publish()
    except OSError as error:
        worded = from_os_error(error)
        hint = "The old cluster is as it was. Mend the cause, and run the command again."
        raise PagelabError(worded.message, detail=worded.detail, hint=hint) from None
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("The old cluster is as it was. Run the command again to start over.")
        raise
    if plan.target.install.build:
        remember_cluster(str(new))
    return relation_log


def rehearse(plan: Plan, survey: RelationLog) -> list[Finding]:
    """Convert the catalogs and a sample of the rows, let the new server finish them, and list what fails."""
    if any(blocker.kind in _KEEP_SERVER_FROM_WORKING for blocker in plan.blockers):
        return []
    places, ownership = plan.places, skeleton.ownership_of(plan.request.old)
    configuration = plan.configuration or Configuration(plan.request.old, plan.request.old)
    altered = {table.path for schema in plan.old.schemas for table, _ in tables_to_alter(plan, schema)}
    sample = choose_sample(plan.old, survey, altered)
    with (
        scratch_directory(Path(tempfile.gettempdir())) as scratch,
        staged(
            scratch / "new", ownership, places.version_directory, dict.fromkeys(places.tablespaces)
        ) as staging,
    ):
        compile_remaining_kernels(plan.old.directory, scratch)
        try:
            return list(_fill(staging, plan, configuration, RelationLog(), sample))
        except Blocked as blocked:  # The catalogs themselves cannot be converted.
            return list(blocked.blockers)


def _fill(
    staging: Staging,
    plan: Plan,
    configuration: Configuration,
    relation_log: RelationLog,
    sample: Sample | None,
) -> Generator[Finding, None, None]:
    """Write all but the configuration, and yield a blocker for each step that the new server cannot do."""
    request, old, target = plan.request, plan.old, plan.target
    skeleton.make_directories(staging, old, target)
    # pg_resetwal syncs, which is quick only before the disk is busy.
    skeleton.write_control(staging, old.directory, target, [])
    with closing(Files(target.control.format, request.has_checksums, staging.ownership)) as files:
        plan.pages.write(files, staging.path, relation_log, sample)
        if relation_log.last_value_ids:
            skeleton.write_control(staging, old.directory, target, relation_log.last_value_ids)
        # An index's functions may need an extension's files.
        others = [one for one in plan.other_files if not sample or one.lstat().st_size <= TABLE_BYTES]
        copy_other_files(others, request.old, staging.path, staging.ownership)
        skeleton.write_configuration(staging, configuration.carried_files)
        yield from finish_cluster(plan, configuration, staging, relation_log)
