"""Everything that is known before a page is written, with the blockers and warnings found on the way."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pagelab.base.files import remove_tree
from pagelab.base.units import MB
from pagelab.convert.config.block_units import BlockUnits
from pagelab.convert.config.search import find_config_file
from pagelab.convert.config.translation import Configuration, Translation
from pagelab.convert.new_cluster.commit_timestamps import logs_bytes
from pagelab.convert.new_cluster.other_files import find_other_files, unreadable
from pagelab.convert.old_cluster.relations import OldCluster, read_cluster
from pagelab.convert.pages.page_pass import MOST_LIKELY_GROWTH, PagePass
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.convert.preflight.cluster_checks import cluster_findings, disabled_subscriptions
from pagelab.convert.preflight.deferred_indexes import deferred_indexes
from pagelab.convert.preflight.locations import Locations, find_locations, shortages
from pagelab.convert.preflight.new_server import NewServer
from pagelab.convert.preflight.server_checks import checking_server
from pagelab.convert.preflight.too_wide import unfit_declarations
from pagelab.convert.request import Request
from pagelab.convert.results import Finding, split_accepted
from pagelab.geometry import Geometry
from pagelab.progress import Step, report_progress, reporting_to, silent

_MOST_EXPANSION = 50  # Smaller chunks of a large object compress less, and can take this many times more.
_MAP_BLOCKS, _FILE_SLACK_BYTES = 5, 4096  # A relation's FSM and visibility map take at least this much.
_SKELETON_BYTES = 8 * MB


@dataclass
class Plan:
    request: Request
    old: OldCluster
    new_server: NewServer
    locations: Locations
    units: BlockUnits
    configuration: Configuration
    pages: PagePass
    other_files: list[Path]
    blockers: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)

    def measure_all_pages(self) -> RelationLog:
        """Read every page and return the new sizes, without writing."""
        log = self.pages.measure()
        sizes = {path: size.new_bytes for path, size in log.sizes.items() if path}
        self.blockers += [*log.blockers, *shortages(self._disk_space(sizes))]
        return log

    def look_for_blockers(self) -> None:
        """Find what would not fit the new pages or the disk, reading only where that can happen."""
        if self.may_lack_space():
            self.measure_all_pages()
        elif suspects := self.pages.tables_that_may_not_fit():
            self.blockers += self.pages.measure(suspects).blockers

    def may_lack_space(self) -> bool:
        sizes = {path: MOST_LIKELY_GROWTH * size for path, size in self.old.sizes.items()}
        for group in self.old.groups:
            if group.is_catalog("pg_largeobject"):
                sizes[str(group.table.path)] *= _MOST_EXPANSION
        return any(shortages(self._disk_space(sizes)))

    def _disk_space(self, sizes: dict[str, int]) -> Iterator[tuple[Path | None, int]]:
        """Yield amounts of disk space, each with the directory where it is needed."""
        old, overhead = self.old, _MAP_BLOCKS * self.pages.geometry.block_size + _FILE_SLACK_BYTES
        yield from (
            (self.locations.location_of(old.directory.path, path), size + overhead)
            for path, size in sizes.items()
        )
        sorted_tables = (
            one.toast.table if one.toast else one.table
            for one in old.groups
            if one.toast or one.is_catalog("pg_largeobject")
        )
        largest_sort = max(map(old.bytes_of, sorted_tables), default=0)
        spilled = largest_sort if largest_sort > self.request.work_mem_bytes else 0
        yield self.locations.new, sum(path.lstat().st_size for path in self.other_files)
        yield (
            self.locations.new,
            spilled + logs_bytes(old.directory.path, old.directory.control) + _SKELETON_BYTES,
        )
        yield self.locations.wal or self.locations.new, 2 * self.request.control.wal_segment_bytes


def make_plan(request: Request, source: Path, wait_for_server: Callable[[], NewServer]) -> Plan:
    """Read the old cluster in `source`, which may be a recovered copy of it, and run the preflight checks."""
    report_progress(Step("Reading the catalogs"))
    old = read_cluster(source, request.old)
    with old.directory.reading():
        deferred = deferred_indexes(old, request.deferred_indexes)
        locations, found = find_locations(request, old)
        found += cluster_findings(old)
        warnings = list(disabled_subscriptions(old))
        _load_kernels(old)
        report_progress(Step("Asking the new server"))
        new_server = wait_for_server()
        other_files = find_other_files(old, new_server.empty_cluster)
        with checking_server(new_server) as checks:
            units = BlockUnits(request.control, checks.block_settings())
            configuration = Configuration(request.old, request.old)
            if config_file := request.config_file or find_config_file(request.old):
                configuration = Translation(config_file, request.old, request.new or request.old, units).run()
            found += checks.blockers(old, configuration, verifies=request.verify)
            warnings += [*checks.warnings(old, configuration), *configuration.warnings]
            lacks_lz4 = not checks.has_lz4()
    remove_tree(new_server.empty_cluster)  # A later sync would otherwise write it to disk.
    if config_file is None:
        reason = f'no configuration was found for "{request.old}"'
        missing = Finding("configuration", reason, hint="Name its postgresql.conf with --config-file.")
        (warnings if old.is_copy and request.new is None else found).append(missing)
    if old.is_copy:
        detail = "It lacks the primary's later changes, replication slots and rows of unlogged tables."
        warnings.append(Finding("copy", "the old cluster is a base backup or a standby", detail))
    geometry = Geometry.of(new_server.control.format.block_size)
    of_empty_tables, of_filled_tables = unfit_declarations(old, geometry, deferred)
    found += [*unreadable(other_files), *of_empty_tables]
    blockers, accepted = split_accepted(found, request.accepted)
    warnings += [*accepted, *of_filled_tables]
    pages = PagePass(
        old, geometry, request.jobs, request.work_mem_bytes, lacks_lz4, request.accepted, deferred
    )
    return Plan(
        request, old, new_server, locations, units, configuration, pages, other_files, blockers, warnings
    )


def _load_kernels(old: OldCluster) -> None:
    """Measuring one small table loads most of the kernels, while the new server's initdb is still at work."""
    small = [group for group in old.schemas[0].groups if group.is_catalog("pg_database")]
    with reporting_to(silent):
        PagePass(old, old.directory.geometry, 1, MB).measure(small)
