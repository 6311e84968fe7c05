"""Writes the new cluster from a plan without blockers."""

import json
from contextlib import closing
from pathlib import Path

from pagelab.convert import skeleton
from pagelab.convert.configuration import Configuration
from pagelab.convert.family import Ledger
from pagelab.convert.finish import Finisher
from pagelab.convert.other_files import copy_other_files
from pagelab.convert.plan import Plan
from pagelab.convert.staging import Staging, staged, synced_at_end
from pagelab.dispatch.clusters import MARKER, marker_for, remember_cluster
from pagelab.errors import PagelabError, from_os_error
from pagelab.progress import Progress, Step
from pagelab.storage.rewrite.destination import Files


def write_cluster(plan: Plan, new: Path, configuration: Configuration, progress: Progress) -> Ledger:
    places, ownership = plan.places, skeleton.ownership_of(plan.request.old)
    try:
        with staged(new, ownership, places.version_directory, places.tablespaces) as staging:
            with synced_at_end(staging, [place for place in places.tablespaces.values() if place]):
                ledger = _fill(staging, plan, configuration, progress)
                progress(Step("Syncing to disk"))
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
    return ledger


def _fill(staging: Staging, plan: Plan, configuration: Configuration, progress: Progress) -> Ledger:
    request, old, target = plan.request, plan.old, plan.target
    skeleton.make_directories(staging, old, target)
    # pg_resetwal syncs, which is quick only before the disk is busy.
    skeleton.write_control(staging, request.control, target, [])
    with closing(Files(target.control.format, request.has_checksums, staging.ownership)) as files:
        ledger = plan.pages.write(files, staging.path)
        if ledger.last_value_ids:
            skeleton.write_control(staging, request.control, target, ledger.last_value_ids)
        finisher = Finisher(
            target.install.bindir,
            staging.path,
            old.directory.geometry,
            plan.pages.geometry,
            plan.units,
            configuration,
            ledger,
            request.work_mem_bytes,
            request.verify,
            progress,
        )
        finisher.finish(old.schemas, staging.ownership)
    # Only now: the server above was not to see any of this.
    copy_other_files(plan.other_files, request.old, staging.path, staging.ownership)
    skeleton.write_configuration(staging, configuration)
    if build := target.install.build:
        staging.ownership.write(
            staging.path / MARKER, json.dumps(marker_for(build), indent=2).encode() + b"\n"
        )
    return ledger
