"""A check and a conversion, each as the list of its phases.

The storage engine is imported late: loading Numba then overlaps the new server's initdb.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Unpack

from pagelab.base.accounts import StrPath, server_account
from pagelab.base.units import MB, parse_block_size
from pagelab.convert.old_cluster.opening import at_rest, require_stopped
from pagelab.convert.preflight.locations import require_new_place
from pagelab.convert.preflight.new_server import preparing_target
from pagelab.convert.request import (
    ACCEPTABLE,
    DEFAULT_WORK_MEM_BYTES,
    Options,
    Request,
    checked_jobs,
    find_cluster,
    make_request,
)
from pagelab.convert.results import Blocked, Check, Conversion, Finding, Survey, in_order
from pagelab.geometry import Geometry
from pagelab.progress import Progress, reporting_to

if TYPE_CHECKING:
    from pagelab.convert.pages.page_pass import PagePass
    from pagelab.convert.pages.relation_log import RelationLog
    from pagelab.convert.plan import Plan

# A check may not write, so it cannot measure these.
WRITE_BYTES_PER_SECOND = 400 * MB
REBUILD_BYTES_PER_SECOND = 10 * MB
_FIXED_SECONDS = 2


def convert_cluster(
    old: StrPath, new: StrPath, *, progress: Progress | None = None, **options: Unpack[Options]
) -> Conversion:
    """Write `new` from the stopped cluster `old`, which is only read. Raises `Blocked` with all blockers."""
    with reporting_to(progress):
        started = time.monotonic()
        request = make_request(old, new, options)
        with _planned(request) as plan:
            from pagelab.convert.config.search import installed_bindir
            from pagelab.convert.new_cluster.writing import write_cluster
            from pagelab.convert.preflight.cluster_state import left_behind

            plan.look_for_blockers()
            if plan.blockers or plan.configuration is None or request.new is None:
                raise Blocked(plan.blockers)
            relation_log = write_cluster(plan, request.new, plan.configuration)
        install = plan.target.install
        return Conversion(
            **_figures(plan.pages, relation_log, [], plan.warnings),
            old=request.old,
            new=request.new,
            version=install.version,
            wal_block_size=plan.target.control.format.wal_block_size,
            old_wal_block_size=request.control.format.wal_block_size,
            bindir=install.bindir,
            old_bindir=installed_bindir(request.old),
            build=install.build.name if install.build else None,
            owner=server_account(request.new).name,
            config_file=plan.configuration.source,
            has_checksums=request.has_checksums,
            is_verified=request.verify,
            unverified=in_order(relation_log.unverified),
            seconds=time.monotonic() - started,
            left_behind=left_behind(request.old),
        )


def check_conversion(
    old: StrPath, new: StrPath | None = None, *, progress: Progress | None = None, **options: Unpack[Options]
) -> Check:
    """Read every page, and rehearse the new server's steps on a sample. Only `new` is not written.

    Raises `Blocked` if the catalogs are too damaged to be read. Without `new`, the disk space is not checked.
    """
    with reporting_to(progress), _planned(make_request(old, new, options)) as plan:
        from pagelab.convert.new_cluster.writing import rehearse
        from pagelab.convert.preflight.cluster_state import left_behind

        started = time.monotonic()
        relation_log = plan.survey()
        seconds = _FIXED_SECONDS + time.monotonic() - started
        for size in relation_log.sizes.values():
            seconds += size.new_bytes / (
                REBUILD_BYTES_PER_SECOND if size.is_rebuilt else WRITE_BYTES_PER_SECOND
            )
        plan.blockers += rehearse(plan, relation_log)
        figures = _figures(plan.pages, relation_log, plan.blockers, plan.warnings)
        return Check(**figures, downtime_seconds=seconds, left_behind=left_behind(plan.request.old))


def survey_sizes(
    directory: StrPath,
    block_sizes: Iterable[int | str],
    *,
    jobs: int | None = None,
) -> dict[int, Survey]:
    """What the data would be at each size. No build is needed, and so none is checked."""
    from pagelab.convert.old_cluster.schema import read_cluster
    from pagelab.convert.pages.page_pass import PagePass
    from pagelab.convert.preflight.cluster_state import cluster_findings, sort_out
    from pagelab.storage import announce_compilation

    cluster, surveys = find_cluster(directory), {}
    require_stopped(cluster)
    with at_rest(cluster) as source, announce_compilation():
        old = read_cluster(source)
        findings = sort_out(cluster_findings(old, cluster), ACCEPTABLE)
        for size in map(parse_block_size, block_sizes):
            pages = PagePass(
                old,
                Geometry.of(size),
                checked_jobs(jobs),
                DEFAULT_WORK_MEM_BYTES,
                accepted=frozenset(ACCEPTABLE),
            )
            surveys[size] = Survey(**_figures(pages, pages.survey(), *findings))
    return surveys


@contextmanager
def _planned(request: Request) -> Iterator["Plan"]:
    require_stopped(request.old)
    require_new_place(request)
    with preparing_target(request) as wait_for_target, at_rest(request.old) as source:
        from pagelab.convert.plan import make_plan
        from pagelab.storage import DamagedCatalog, announce_compilation

        try:
            with announce_compilation():
                yield make_plan(request, source, wait_for_target)
        except DamagedCatalog as error:
            damage = Finding(
                "damage", error.message, error.detail, error.hint, error.database, "pg_catalog", error.catalog
            )
            raise Blocked([damage]) from None


def _figures(
    pages: "PagePass", relation_log: "RelationLog", blockers: list[Finding], warnings: list[Finding]
) -> dict[str, Any]:
    """The fields of a `Survey`."""
    relations = sorted(
        relation_log.sizes.values(), key=lambda one: (one.database or "", one.schema, one.name)
    )
    return {
        "block_size": pages.geometry.block_size,
        "old_block_size": pages.old.directory.geometry.block_size,
        "old_bytes": sum(pages.old.sizes.values()),
        "new_bytes": sum(one.new_bytes for one in relations),
        "blockers": in_order([*blockers, *relation_log.blockers]),
        "warnings": in_order([*warnings, *relation_log.warnings]),
        "relations": tuple(relations),
    }
