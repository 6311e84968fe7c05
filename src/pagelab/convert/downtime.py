"""Estimates how long a conversion takes, from the times of a check and a short trial of the new disk."""

import os
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pagelab.base.files import free_bytes, nearest_existing, sync_filesystem
from pagelab.base.units import KB, MB
from pagelab.convert.finish import Finishing
from pagelab.convert.finish.jobs import Job
from pagelab.convert.finish.servers import worker_count
from pagelab.convert.new_cluster.skeleton import ownership_of
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.convert.plan import Plan
from pagelab.progress import Step, report_progress
from pagelab.storage import thread_count
from pagelab.storage.rewrite import Files

_TRIAL_BYTES, _TRIAL_SECONDS, _WRITE_BYTES = 512 * MB, 2, MB
_TRIAL_FILES, _SMALL_FILE_BYTES = 200, 4 * KB
_FILES_PER_TABLE = 2  # A table with rows has a visibility map, and mostly a free space map.


class Timings(NamedTuple):
    """What a check has measured. A conversion repeats the first two, and the rehearsal's quick steps."""

    planning_seconds: float
    page_seconds: float
    survey: RelationLog
    rehearsal: Finishing
    sample: RelationLog


class DiskCosts(NamedTuple):
    seconds_per_byte: float
    processor_seconds_per_byte: float
    seconds_per_file: float


def estimate_downtime(plan: Plan, timings: Timings) -> float:
    """The threads make pages while the disk writes, so the slower of the two sets the pace."""
    report_progress(Step("Timing the disk"))
    sizes = timings.survey.sizes.values()
    written_bytes = sum(size.new_bytes for size in sizes if not size.is_rebuilt)
    files = sum(1 + _FILES_PER_TABLE * (size.kind != "index" and size.rows > 0) for size in sizes)
    disk, threads = _try_disk(plan, written_bytes), thread_count(plan.request.jobs)
    busy_seconds = timings.page_seconds + written_bytes * disk.processor_seconds_per_byte / threads
    rebuilt_bytes = sum(size.new_bytes for size in sizes if size.is_rebuilt)
    return (
        timings.planning_seconds
        + _seconds_to_look_for_blockers(plan, timings.page_seconds)
        + max(busy_seconds, written_bytes * disk.seconds_per_byte)
        + files * disk.seconds_per_file / threads
        + timings.rehearsal.seconds_outside_jobs
        + _seconds_to_rebuild(plan, timings)
        + rebuilt_bytes * disk.seconds_per_byte
        + _seconds_to_verify(plan, timings)
    )


def _seconds_to_look_for_blockers(plan: Plan, page_seconds: float) -> float:
    if plan.pages.seeks_lz4 or plan.may_lack_space():
        return page_seconds
    if plan.blockers:  # Damage would end the search.
        return 0
    started = time.monotonic()
    suspect_bytes = sum(map(plan.old.total_bytes, plan.pages.tables_that_may_not_fit()))
    return time.monotonic() - started + page_seconds * suspect_bytes / sum(plan.old.sizes.values())


def _seconds_to_rebuild(plan: Plan, timings: Timings) -> float:
    """Scale each sampled rebuild by its table's rows."""

    def scaled(job: Job) -> float:
        assert job.table is not None
        sampled_rows = timings.sample.sizes[job.table.path].rows
        return job.seconds * max(timings.survey.sizes[job.table.path].rows / max(sampled_rows, 1), 1)

    seconds = [scaled(job) for job in timings.rehearsal.rebuilds]
    return max([*seconds, sum(seconds) / worker_count(plan, len(seconds))])


def _seconds_to_verify(plan: Plan, timings: Timings) -> float:
    """Scale the sampled checks by the bytes of all relations."""
    checks = timings.rehearsal.checks
    whole, sampled = (
        sum(size.new_bytes for size in log.sizes.values()) for log in (timings.survey, timings.sample)
    )
    return sum(job.seconds for job in checks) * whole / max(sampled, 1) / worker_count(plan, len(checks))


def _try_disk(plan: Plan, wanted_bytes: int) -> DiskCosts:
    """Write files that have no name, so that nothing stays behind even if pagelab is killed."""
    request, new_format = plan.request, plan.new_server.control.format
    place = nearest_existing(request.new) if request.new else Path(tempfile.gettempdir())
    most_bytes = min(
        wanted_bytes, _TRIAL_BYTES, new_format.segment_bytes - _WRITE_BYTES, free_bytes(place) // 4
    )
    content = os.urandom(_WRITE_BYTES)
    pages = np.frombuffer(content, np.uint8).reshape(-1, new_format.block_size)
    sync_filesystem(place)
    with (
        tempfile.TemporaryFile(dir=place) as file,
        closing(Files(new_format, request.has_checksums, ownership_of(request.old))) as destination,
    ):
        started, processor_started, size = time.monotonic(), time.process_time(), 0
        while size < most_bytes and time.monotonic() - started < _TRIAL_SECONDS:
            # The copy stands in for filling the pages, which a check leaves out.
            destination.write(f"/proc/self/fd/{file.fileno()}", size // new_format.block_size, pages.copy())
            size += _WRITE_BYTES
        os.fsync(file.fileno())
        seconds, processor_seconds = time.monotonic() - started, time.process_time() - processor_started
    with ExitStack() as files:
        started, count = time.monotonic(), min(_TRIAL_FILES, most_bytes // _SMALL_FILE_BYTES)
        for _ in range(count):
            small = files.enter_context(tempfile.TemporaryFile(buffering=0, dir=place))
            small.write(content[:_SMALL_FILE_BYTES])
        sync_filesystem(place)
        seconds_per_file = (time.monotonic() - started) / max(count, 1)
    return DiskCosts(seconds / max(size, 1), processor_seconds / max(size, 1), seconds_per_file)
