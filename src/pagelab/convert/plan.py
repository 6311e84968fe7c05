"""Everything that is known before a page is written, with the blockers and warnings found on the way."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pagelab.convert.block_units import BlockUnits
from pagelab.convert.checks import cluster_findings
from pagelab.convert.config_search import find_config_file
from pagelab.convert.configuration import Configuration, Translation
from pagelab.convert.family import Ledger
from pagelab.convert.other_files import find_other_files, unreadable
from pagelab.convert.pages import Pass
from pagelab.convert.places import Places, find_places, shortages
from pagelab.convert.probe import probing
from pagelab.convert.request import Request
from pagelab.convert.results import Finding
from pagelab.convert.schema import OldCluster, read_cluster
from pagelab.convert.target import Target
from pagelab.files import remove_tree
from pagelab.geometry import Geometry
from pagelab.progress import Progress, Step, silent
from pagelab.units import MB

_MOST_LIKELY_GROWTH = 3  # With this much room, a real run does not count its pages first.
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
    pages: Pass
    other_files: list[Path]
    blockers: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)

    def survey(self) -> Ledger:
        """Of all pages."""
        ledger = self.pages.survey()
        sizes = {path: size.new_bytes for path, size in ledger.sizes.items() if path}
        self.blockers += [*ledger.blockers, *shortages(self._needs(sizes))]
        return ledger

    def look_for_blockers(self) -> None:
        """Finds what `survey` would, but for damage, and reads only where a blocker is possible."""
        sizes = {path: _MOST_LIKELY_GROWTH * size for path, size in self.old.sizes.items()}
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
        yield self.places.new, spilled + 2 * self.request.control.wal_segment_bytes + _SKELETON_BYTES


def make_plan(
    request: Request, source: Path, wait_for_target: Callable[[], Target], progress: Progress
) -> Plan:
    """`source` is the old cluster, or a recovered copy of it."""
    progress(Step("Reading the catalogs"))
    old = read_cluster(source)
    is_copy = source != request.old
    with old.directory.reading():
        blockers, warnings = cluster_findings(old, request.accepted)
        places, misplaced = find_places(request, old, is_copy=is_copy)
        # initdb is still at work. Counting one small table meanwhile loads most of the kernels.
        warm_up = [family for family in old.schemas[0].families if family.is_catalog("pg_database")]
        Pass(old, old.directory.geometry, 1, request.work_mem_bytes, silent).survey(warm_up)
        progress(Step("Asking the new server"))
        target = wait_for_target()
        other_files = find_other_files(request.old, target.empty_cluster)
        with probing(target) as probe:
            units = BlockUnits(request.control, probe.block_settings())
            config_file = request.config_file or find_config_file(request.old)
            configuration = (
                Translation(config_file, request.old, request.new or request.old, units).run()
                if config_file
                else None
            )
            blockers += [*misplaced, *probe.blockers(old, configuration, verifies=request.verify)]
            warnings += [*probe.warnings(old), *(configuration.warnings if configuration else ())]
            seeks_lz4 = not probe.has_lz4()
    remove_tree(target.empty_cluster)  # Before a sync would write it out.
    if configuration is None:
        reason, hint = (
            f'no configuration was found for "{request.old}"',
            "Name its postgresql.conf with --config-file.",
        )
        (warnings if is_copy else blockers).append(Finding("configuration", reason, hint=hint))
    if is_copy:
        detail = "The primary's replication slots, unlogged tables and tablespace directories are not in it."
        warnings.append(Finding("copy", "this is a check of a backup or a standby", detail))
    blockers += unreadable(other_files)
    geometry = Geometry.of(target.control.format.block_size)
    pages = Pass(old, geometry, request.jobs, request.work_mem_bytes, progress, seeks_lz4)
    return Plan(request, old, target, places, units, configuration, pages, other_files, blockers, warnings)
