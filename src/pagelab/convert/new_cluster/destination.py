"""Provides the directory that a cluster is written into: the real one, or a scratch one for a rehearsal."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pagelab.base.files import remove_tree
from pagelab.base.scratch import scratch_directory
from pagelab.convert.new_cluster.skeleton import ownership_of
from pagelab.convert.new_cluster.staging import Staging, staged, synced_at_end
from pagelab.convert.plan import Plan
from pagelab.errors import PagelabError, from_os_error
from pagelab.progress import Step, report_progress
from pagelab.registry.clusters import MARKER, marker_for, remember_cluster


@contextmanager
def published_at_end(plan: Plan, new: Path) -> Iterator[Staging]:
    """Yield a hidden directory. If the block succeeds, sync it and give it the name `new`."""
    locations, ownership, build = (
        plan.locations,
        ownership_of(plan.request.old),
        plan.new_server.install.build,
    )
    try:
        with staged(
            new, ownership, locations.version_directory, locations.tablespaces, locations.wal
        ) as staging:
            with synced_at_end(staging, locations.outside):
                yield staging
                if build:
                    ownership.write(
                        staging.path / MARKER, json.dumps(marker_for(build), indent=2).encode() + b"\n"
                    )
                if plan.request.uses_up_old:  # The sync would write it to disk as well.
                    remove_tree(plan.request.old / "base")
                report_progress(Step("Syncing to disk"))
            plan.old.directory.require_unchanged()
            staging.publish()
    except OSError as error:
        worded = from_os_error(error)
        hint = "The old cluster is unchanged. Fix the cause, and run the command again."
        raise PagelabError(worded.message, detail=worded.detail, hint=hint) from None
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("The old cluster is unchanged. Run the command again to start over.")
        raise
    if build:
        remember_cluster(str(new))


@contextmanager
def scratch_cluster(plan: Plan) -> Iterator[Staging]:
    """Yield a temporary directory that has its tablespaces and its WAL inside it."""
    ownership, inside = ownership_of(plan.request.old), dict.fromkeys(plan.locations.tablespaces)
    with (
        scratch_directory(Path(tempfile.gettempdir())) as scratch,
        staged(scratch / "new", ownership, plan.locations.version_directory, inside) as staging,
    ):
        yield staging
