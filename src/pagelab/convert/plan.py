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
from pagelab.convert.old_cluster.schema import OldCluster, read_cluster
from pagelab.convert.pages.page_pass import MOST_LIKELY_GROWTH, PagePass
from pagelab.convert.pages.relation_log import RelationLog
from pagelab.convert.preflight.cluster_state import cluster_findings, disabled_subscriptions, sort_out
from pagelab.convert.preflight.deferred_indexes import deferred_indexes
from pagelab.convert.preflight.locations import Places, find_places, shortages
from pagelab.convert.preflight.new_server import Target
from pagelab.convert.preflight.server_features import probing
from pagelab.convert.preflight.too_wide import unfit_declarations
from pagelab.convert.request import Request
from pagelab.convert.results import Finding
from pagelab.geometry import Geometry
from pagelab.progress import Step, report_progress, reporting_to, silent

_MOST_EXPANSION = 50  # Of large objects, which lose their compression.
_MAP_BLOCKS, _FILE_SLACK_BYTES = 5, 4096  # What a relation's other forks take, at least.
_SKELETON_BYTES = 8 * MB


@dataclass
class Plan:
    request: Request
    old: OldCluster
    target: Target
    places: Places
    units: BlockUnits
    configuration: Configuration | None
    pages: PagePass
    other_files: list[Path]
    blockers: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)

    def survey(self) -> RelationLog:
        """Read every page and return the new sizes, without writing."""
        relation_log = self.pages.survey()
        sizes = {path: size.new_bytes for path, size in relation_log.sizes.items() if path}
        self.blockers += [*relation_log.blockers, *shortages(self._needs(sizes))]
        return relation_log

    def look_for_blockers(self) -> None:
        """Finds what `survey` would, but for damage, and reads only where a blocker is possible."""
        sizes = {path: MOST_LIKELY_GROWTH * size for path, size in self.old.sizes.items()}
        for family in self.old.families:
            if family.is_catalog("pg_largeobject"):
                sizes[str(family.table.path)] *= _MOST_EXPANSION
        if any(shortages(self._needs(sizes))):
            self.survey()
        elif suspects := self.pages.suspects():
            self.blockers += self.pages.survey(suspects).blockers

    def _needs(self, sizes: dict[str, int]) -> Iterator[tuple[Path | None, int]]:
        old, overhead = self.old, _MAP_BLOCKS * self.pages.geometry.block_size + _FILE_SLACK_BYTES
        yield from (
            (self.places.location_of(old.directory.path, path), size + overhead)
            for path, size in sizes.items()
        )
        sorted_tables = (
            one.toast.table if one.toast else one.table
            for one in old.families
            if one.toast or one.is_catalog("pg_largeobject")
        )
        largest_sort = max(map(old.bytes_of, sorted_tables), default=0)
        spilled = largest_sort if largest_sort > self.request.work_mem_bytes else 0
        yield self.places.new, sum(path.lstat().st_size for path in self.other_files)
        yield (
            self.places.new,
            spilled + logs_bytes(old.directory.path, old.directory.control) + _SKELETON_BYTES,
        )
        yield self.places.wal or self.places.new, 2 * self.request.control.wal_segment_bytes


def make_plan(request: Request, source: Path, wait_for_target: Callable[[], Target]) -> Plan:
    """`source` is the old cluster, or a recovered copy of it."""
    report_progress(Step("Reading the catalogs"))
    old = read_cluster(source)
    is_copy = source != request.old
    with old.directory.reading():
        deferred = deferred_indexes(old, request.deferred_indexes)
        places, found = find_places(request, old, is_copy=is_copy)
        found += cluster_findings(old, request.old)
        warnings = list(disabled_subscriptions(old))
        # initdb is still at work. Counting one small table meanwhile loads most of the kernels.
        warm_up = [family for family in old.schemas[0].families if family.is_catalog("pg_database")]
        with reporting_to(silent):
            PagePass(old, old.directory.geometry, 1, request.work_mem_bytes).survey(warm_up)
        report_progress(Step("Asking the new server"))
        target = wait_for_target()
        other_files = find_other_files(request.old, old, target.empty_cluster)
        with probing(target) as probe:
            units = BlockUnits(request.control, probe.block_settings())
            config_file = request.config_file or find_config_file(request.old)
            configuration = (
                Translation(config_file, request.old, request.new or request.old, units).run()
                if config_file
                else None
            )
            found += probe.blockers(old, configuration, request)
            warnings += [
                *probe.warnings(old, configuration),
                *(configuration.warnings if configuration else ()),
            ]
            seeks_lz4 = not probe.has_lz4()
    remove_tree(target.empty_cluster)  # Before a sync would write it out.
    if configuration is None:
        reason = f'no configuration was found for "{request.old}"'
        missing = Finding("configuration", reason, hint="Name its postgresql.conf with --config-file.")
        (warnings if is_copy and request.new is None else found).append(missing)
    if is_copy:
        detail = (
            "It lacks whatever the primary has written since, and the primary's replication slots and the "
            "rows of its unlogged tables."
        )
        warnings.append(Finding("copy", "the old cluster is a base backup or a standby", detail))
    geometry = Geometry.of(target.control.format.block_size)
    found += [*unreadable(other_files), *unfit_declarations(old, geometry, deferred)]
    blockers, accepted = sort_out(found, request.accepted)
    pages = PagePass(
        old, geometry, request.jobs, request.work_mem_bytes, seeks_lz4, request.accepted, deferred
    )
    return Plan(
        request, old, target, places, units, configuration, pages, other_files, blockers, warnings + accepted
    )
