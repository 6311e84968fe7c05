"""The public functions. Each starts on the new server's empty cluster first, while Numba is being loaded."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from pagelab.base.accounts import StrPath
from pagelab.base.units import parse_block_size
from pagelab.build import find_bindir
from pagelab.convert.old_cluster.opening import at_rest, require_stopped
from pagelab.convert.preflight.locations import require_new_place
from pagelab.convert.preflight.new_server import NewServer, preparing_new_server
from pagelab.convert.request import Options, Request, checked_jobs, find_cluster, make_request
from pagelab.convert.results import Check, Conversion, Survey
from pagelab.debian import check_registration
from pagelab.progress import Progress, reporting_to


def convert_cluster(
    old: StrPath, new: StrPath, *, progress: Progress | None = None, **options: Unpack[Options]
) -> Conversion:
    """Write `new` from the stopped cluster `old`, which is only read. Raise `Blocked` if it cannot."""
    with reporting_to(progress):
        return _convert(make_request(old, new, options))


def convert_scratch_copy(copy: Path, new: Path, options: Options) -> Conversion:
    """Convert a copy that is deleted afterwards. It is left unusable."""
    return _convert(replace(make_request(copy, new, options), uses_up_old=True))


def check_conversion(
    old: StrPath, new: StrPath | None = None, *, progress: Progress | None = None, **options: Unpack[Options]
) -> Check:
    """Read every page, and rehearse the new server's steps on a sample, without writing `new`.

    Raise `Blocked` if the catalogs are too damaged to be read. Without `new`, the disk space is not checked,
    and the downtime is estimated for the disk of the temporary directory.
    """
    started, request = time.monotonic(), make_request(old, new, options)
    with reporting_to(progress), _opened(request) as (source, wait_for_server):
        from pagelab.convert import phases

        return phases.check(request, source, wait_for_server, started)


def survey_sizes(
    directory: StrPath, block_sizes: Iterable[int | str], *, jobs: int | None = None
) -> dict[int, Survey]:
    """Measure what the data would take at each block size. No build is needed, and so none is checked."""
    from pagelab.convert import phases

    cluster = find_cluster(directory)
    require_stopped(cluster)
    with at_rest(cluster) as source:
        return phases.survey(cluster, source, map(parse_block_size, block_sizes), checked_jobs(jobs))


def _convert(request: Request) -> Conversion:
    started = time.monotonic()
    with _opened(request) as (source, wait_for_server):
        from pagelab.convert import phases

        return phases.convert(request, source, wait_for_server, started)


@contextmanager
def _opened(request: Request) -> Iterator[tuple[Path, Callable[[], NewServer]]]:
    require_stopped(request.old)
    require_new_place(request)
    if request.debian_cluster is not None:
        bindir = find_bindir(request.spec.bindir) if request.spec.bindir else None
        check_registration(request.control.major, request.debian_cluster, request.new, bindir, request.old)
    with preparing_new_server(request) as wait_for_server, at_rest(request.old) as source:
        yield source, wait_for_server
