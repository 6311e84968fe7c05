"""A conversion, a check and a survey, each as the list of its phases."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pagelab.base.accounts import server_account
from pagelab.convert.config.search import installed_bindir
from pagelab.convert.downtime import Timings, estimate_downtime
from pagelab.convert.finish import Finishing, finish_cluster, tables_to_alter
from pagelab.convert.new_cluster import skeleton
from pagelab.convert.new_cluster.destination import published_at_end, scratch_cluster
from pagelab.convert.new_cluster.other_files import copy_other_files, left_behind
from pagelab.convert.new_cluster.staging import Staging
from pagelab.convert.old_cluster.relations import read_cluster
from pagelab.convert.pages.page_pass import PagePass
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.convert.pages.sample import TABLE_BYTES, Sample, choose_sample
from pagelab.convert.plan import Plan, make_plan
from pagelab.convert.preflight.cluster_checks import cluster_findings
from pagelab.convert.preflight.new_server import NewServer
from pagelab.convert.request import ACCEPTABLE, DEFAULT_WORK_MEM_BYTES, Request
from pagelab.convert.results import (
    Blocked,
    Check,
    Conversion,
    Finding,
    Survey,
    in_order,
    sentence,
    split_accepted,
)
from pagelab.debian import DebianCluster, Predecessor, register
from pagelab.errors import PagelabError, from_os_error
from pagelab.geometry import Geometry
from pagelab.storage import DamagedCatalog, announce_compilation, seconds_spent_compiling
from pagelab.storage.rewrite import Files, compile_remaining_kernels

# With one of these blockers a rehearsal would only fail for the same reason again, in less clear words.
_STOP_THE_SERVER = (
    "feature",
    "file",
    "invalid-database",
    "library",
    "locale",
    "prepared-transaction",
    "setting",
)


def convert(
    request: Request, source: Path, wait_for_server: Callable[[], NewServer], started: float
) -> Conversion:
    assert request.new
    with _reading_pages():
        plan, log = make_plan(request, source, wait_for_server), RelationLog()
        plan.look_for_blockers()
        if plan.blockers:
            raise Blocked(plan.blockers)
        with (
            published_at_end(plan, request.new) as staging,
            closing(_fill(staging, plan, log, Finishing())) as blockers,
        ):
            if blocker := next(blockers, None):
                raise Blocked([blocker])
    install, registered = plan.new_server.install, _register(plan, request.new)
    return Conversion(
        **_survey_fields(plan.pages, log, [], plan.warnings),
        old=request.old,
        new=request.new,
        version=install.version,
        wal_block_size=plan.new_server.control.format.wal_block_size,
        old_wal_block_size=request.control.format.wal_block_size,
        bindir=install.bindir,
        old_bindir=installed_bindir(request.old),
        build=install.build.name if install.build else None,
        owner=server_account(request.new).name,
        config_file=plan.configuration.source,
        has_checksums=request.has_checksums,
        is_verified=request.verify,
        unverified=in_order(log.unverified),
        seconds=time.monotonic() - started,
        left_behind=left_behind(request.old),
        debian_cluster=registered,
    )


def check(request: Request, source: Path, wait_for_server: Callable[[], NewServer], started: float) -> Check:
    with _reading_pages():
        plan = make_plan(request, source, wait_for_server)
        planned, compiling = time.monotonic(), seconds_spent_compiling()
        log, rehearsal, sample_log = plan.measure_all_pages(), Finishing(), RelationLog()
        # A conversion finds the kernels compiled.
        page_seconds = time.monotonic() - planned - (seconds_spent_compiling() - compiling)
        if not any(blocker.kind in _STOP_THE_SERVER for blocker in plan.blockers):
            plan.blockers += _rehearse(plan, log, sample_log, rehearsal)
        timings = Timings(planned - started - compiling, page_seconds, log, rehearsal, sample_log)
        downtime = estimate_downtime(plan, timings)
    fields = _survey_fields(plan.pages, log, plan.blockers, plan.warnings)
    return Check(**fields, downtime_seconds=downtime, left_behind=left_behind(request.old))


def survey(original: Path, source: Path, block_sizes: Iterable[int], jobs: int | None) -> dict[int, Survey]:
    with _reading_pages():
        old, surveys = read_cluster(source, original), {}
        findings = split_accepted(cluster_findings(old), ACCEPTABLE)
        for size in block_sizes:
            pages = PagePass(
                old, Geometry.of(size), jobs, DEFAULT_WORK_MEM_BYTES, accepted=frozenset(ACCEPTABLE)
            )
            surveys[size] = Survey(**_survey_fields(pages, pages.measure(), *findings))
    return surveys


def _fill(
    staging: Staging, plan: Plan, log: RelationLog, finishing: Finishing, sample: Sample | None = None
) -> Generator[Finding, None, None]:
    """Write the new cluster, and yield a blocker for each step that the new server cannot do in it."""
    request, old, new_server = plan.request, plan.old, plan.new_server
    started = time.monotonic()
    skeleton.make_directories(staging, old, new_server)
    # pg_resetwal syncs, which is quick only before the disk is busy.
    skeleton.write_control(staging, old.directory, new_server, [])
    finishing.seconds_outside_jobs += time.monotonic() - started
    with closing(Files(new_server.control.format, request.has_checksums, staging.ownership)) as files:
        plan.pages.write(files, staging.path, log, sample)
        if log.last_value_ids:
            skeleton.write_control(staging, old.directory, new_server, log.last_value_ids)
        # These come before the new server's steps, since an index's functions may need an extension's files.
        other_files = [path for path in plan.other_files if not sample or path.lstat().st_size <= TABLE_BYTES]
        copy_other_files(other_files, request.old, staging.path, staging.ownership)
        skeleton.write_configuration(staging, plan.configuration.carried_files)
        yield from finish_cluster(plan, staging, log, finishing)
    skeleton.write_configuration(staging, plan.configuration.files)


def _register(plan: Plan, new: Path) -> DebianCluster | None:
    if (name := plan.request.debian_cluster) is None:
        return None
    install, configuration = plan.new_server.install, plan.configuration
    predecessor = Predecessor(configuration.source.parent, frozenset(configuration.private_lines))
    try:
        return register(new, name, install.build or install.bindir, predecessor)
    except (OSError, PagelabError) as error:
        cause = from_os_error(error) if isinstance(error, OSError) else error
        raise PagelabError(
            f'"{new}" is converted, but could not be registered with Debian\'s tools',
            detail=f"{sentence(cause.message)} {cause.detail}".strip(),
            hint="It is complete, and pg_ctl can start it. The old cluster is unchanged.",
        ) from None


def _rehearse(plan: Plan, measured: RelationLog, log: RelationLog, finishing: Finishing) -> list[Finding]:
    """Convert the catalogs and a sample of the rows into a scratch cluster, and list what fails there."""
    altered = {table.path for schema in plan.old.schemas for table, _ in tables_to_alter(plan, schema)}
    sample = choose_sample(plan.old, measured, altered)
    with scratch_cluster(plan) as staging:
        compile_remaining_kernels(plan.old.directory, staging.path)
        try:
            return list(_fill(staging, plan, log, finishing, sample))
        except Blocked as blocked:  # The catalogs themselves cannot be converted.
            return list(blocked.blockers)


@contextmanager
def _reading_pages() -> Iterator[None]:
    try:
        with announce_compilation():
            yield
    except DamagedCatalog as error:
        place = error.database, "pg_catalog", error.catalog
        raise Blocked([Finding("damage", error.message, error.detail, error.hint, *place)]) from None


def _survey_fields(
    pages: PagePass, log: RelationLog, blockers: list[Finding], warnings: list[Finding]
) -> dict[str, Any]:
    relations = sorted(log.sizes.values(), key=lambda size: (size.database or "", size.schema, size.name))
    return {
        "block_size": pages.geometry.block_size,
        "old_block_size": pages.old.directory.geometry.block_size,
        "old_bytes": sum(pages.old.sizes.values()),
        "new_bytes": sum(size.new_bytes for size in relations),
        "blockers": in_order([*blockers, *log.blockers]),
        "warnings": in_order([*warnings, *log.warnings]),
        "relations": tuple(relations),
    }
