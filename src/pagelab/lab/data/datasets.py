"""Clusters with a workload's data, loaded once for each variant and kept in the cache."""

import json
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import filterfalse
from pathlib import Path

from pagelab.base.accounts import server_account
from pagelab.base.files import (
    digest_of,
    make_public_directory,
    remove_tree,
    sync_filesystem,
    write_atomically,
    write_json,
)
from pagelab.base.home import cache_directory
from pagelab.base.scratch import locked, scratch_directory
from pagelab.base.units import MB
from pagelab.lab.data.loading import Contents, Setup, load_dataset
from pagelab.lab.data.setup.file import open_setup_file
from pagelab.lab.data.storage_digest import storage_digest
from pagelab.lab.data.user_cluster import convert_copy, copy_cluster
from pagelab.lab.data.wide_rows import rewrite_wide_rows
from pagelab.lab.study.settings import QUIET, SUPERUSER, as_arguments
from pagelab.lab.study.variants import Variant
from pagelab.lab.study.workload import Dataset
from pagelab.pgdata.control import ClusterFormat, read_format
from pagelab.server import create_private_cluster, restore_copy

_CACHE_VERSION = 2
_RECORD = "contents.json"
_UNUSED_SECONDS_BEFORE_REMOVAL = 14 * 24 * 3600
_LSN_AND_CHECKSUM_BYTES = 10
_LEAST_REUSED_BYTES = 8 * MB  # Less than this loads in about a second.

# Settings that cannot change what a load leaves on disk. Variants that differ only in these share their data.
_NO_EFFECT_ON_DATA = re.compile(
    r"enable_\w+|\w+_cost|\w+_buffers|\w+_flush_after|effective_\w+|io_\w+|jit\w*|log_\w+|min_parallel_\w+|track_\w+"
    r"|debug_io_direct|fsync|full_page_writes|hash_mem_multiplier|huge_pages|max_parallel_workers_per_gather"
    r"|statement_timeout|synchronous_commit|wal_compression|work_mem"
    r"|autovacuum_naptime|bgwriter_\w+|checkpoint_\w+|lc_messages|max_wal_size|wal_writer_delay|pagelab\.\w+"
)


@dataclass(frozen=True)
class Template:
    """A stopped cluster that is only ever copied."""

    directory: Path
    contents: Contents
    is_from_earlier_edit: bool = False

    def holds_the_same_as(self, other: "Template") -> bool:
        """Return whether both have the same pages, so that either variant can run on either template."""
        return self.contents == other.contents and self.has_the_pages_of(other)

    def has_the_pages_of(self, other: "Template") -> bool:
        """Compare the user's tables and indexes, and not the catalogs."""
        return self.directory == other.directory or (
            read_format(self.directory) == read_format(other.directory)
            and self._page_digest == other._page_digest
        )

    @cached_property
    def data_bytes(self) -> int:
        """Return the size of the user's tables and indexes."""
        return sum(path.stat().st_size for path in self._relation_segments())

    def _relation_segments(self) -> Iterator[Path]:
        for name in self.contents.relation_files:
            first = self.directory / name
            yield from [first, *sorted(first.parent.glob(f"{first.name}.*"))]

    @cached_property
    def _page_digest(self) -> int:
        block_size = read_format(self.directory).block_size
        digest = 0
        for path in self._relation_segments():
            with path.open("rb") as file:
                while page := file.read(block_size):
                    digest = zlib.crc32(page[_LSN_AND_CHECKSUM_BYTES:], digest)
        return digest


class Templates:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._cache = Path(cache_directory(), "data")
        self._made: dict[str, Template] = {}
        self._formats: set[ClusterFormat] = set()  # Complete before any data is loaded.
        self._setup_files: dict[str, Setup] = {}
        self._storage_digests: dict[str, str | None] = {}
        for entry in self._cache.glob(f"*/{_RECORD}"):
            if time.time() - entry.stat().st_mtime > _UNUSED_SECONDS_BEFORE_REMOVAL:
                entry.unlink(missing_ok=True)
                remove_tree(entry.parent)

    def empty(self, variant: Variant) -> Path:
        def make(directory: Path) -> Contents:
            _create_cluster(variant, directory)
            return Contents("postgres", "", [])

        # Each edit of a source directory is another build, whose cluster would only fill the cache.
        place = self._scratch if _is_edited(variant) else self._cache
        directory = self._cached(place, _key([variant.install.identity]), make).directory
        self._formats.add(read_format(directory))
        return directory

    def loaded(
        self,
        dataset: Dataset,
        variant: Variant,
        settings: dict[str, str],
        *,
        baseline: Template | None = None,
        again: bool = False,
    ) -> Template:
        """Return a cluster with this data. With `again`, load it a second time and do not cache it.

        Given the baseline's data, an edited build may get that of an earlier edit.
        """
        if not dataset.then_crash_after:
            settings = {name: settings[name] for name in filterfalse(_NO_EFFECT_ON_DATA.fullmatch, settings)}
        settings = dict(settings.items() - QUIET.items())
        setup, setup_digest, is_cacheable = self.setup_file(dataset.setup_file)
        empty, bindir = self.empty(variant), variant.install.bindir

        def make_cluster(directory: Path) -> None:
            if not dataset.cluster:
                restore_copy(empty, directory, server_account())
                return
            # Convert for every variant or for none, since conversion also compacts and freezes.
            formats = self._formats | {read_format(dataset.cluster)}
            make_copy = convert_copy if len(formats) > 1 else copy_cluster
            make_copy(Path(dataset.cluster), directory, variant, empty)
            if len(block_sizes := {each.block_size for each in formats}) > 1:
                rewrite_wide_rows(bindir, directory, dataset.database, min(block_sizes))

        def make(directory: Path) -> Contents:
            return load_dataset(dataset, bindir, directory, as_arguments(settings), setup, make_cluster)

        is_plain_copy = dataset.cluster and not setup
        maker = [read_format(empty)] if is_plain_copy else [variant.install.identity, settings]
        if again and not is_plain_copy:
            maker, is_cacheable = [*maker, "again"], False
        # A copy of the user's cluster does not outlast the run.
        place = self._cache if is_cacheable and not dataset.cluster else self._scratch
        data = asdict(dataset) | {"setup_file": setup_digest}
        key = _key([maker, data])
        # The storage digest does not cover the WAL, so a crash is always that of the very build.
        may_reuse = place == self._cache and _is_edited(variant) and not dataset.then_crash_after
        if not (may_reuse and baseline and baseline.data_bytes >= _LEAST_REUSED_BYTES):
            return self._cached(place, key, make)
        return self._after_edit(variant, [settings, data], key, make, baseline)

    def _after_edit(
        self, variant: Variant, recipe: object, key: str, make: Callable[[Path], Contents], baseline: Template
    ) -> Template:
        """Reuse only data that has the baseline's pages, so that no edit's effect outlives that edit."""
        if self._is_cached(key) or not (digest := self._storage_digest(variant)):
            return self._cached(self._cache, key, make)
        note = self._cache / f"{_key([str(variant.spec.build_only()), digest, recipe])}.reusable"
        if note.exists() and self._is_cached(earlier_key := note.read_text()):
            earlier = self._cached(self._cache, earlier_key, make)
            if earlier.has_the_pages_of(baseline):
                return replace(earlier, is_from_earlier_edit=True)
        own = self._cached(self._cache, key, make)
        if own.has_the_pages_of(baseline):
            write_atomically(note, key)
        return own

    def _is_cached(self, key: str) -> bool:
        return (self._cache / key / _RECORD).exists()

    def _storage_digest(self, variant: Variant) -> str | None:
        identity = variant.install.identity
        if identity not in self._storage_digests:
            with scratch_directory(self._scratch) as scratch:
                restore_copy(self.empty(variant), scratch / "cluster", server_account())
                self._storage_digests[identity] = storage_digest(variant.install.bindir, scratch / "cluster")
        return self._storage_digests[identity]

    def setup_file(self, path: str) -> tuple[Setup | None, str, bool]:
        """Return the opened file, its digest, and whether what it loads can be cached."""
        if not path:
            return None, "", True
        if path not in self._setup_files:
            self._setup_files[path] = Setup(open_setup_file(Path(path), self._scratch))
        setup = self._setup_files[path]
        return setup, setup.file.digest, setup.file.is_self_contained

    def _cached(self, place: Path, key: str, make: Callable[[Path], Contents]) -> Template:
        if key not in self._made:
            record = place / key / _RECORD
            with locked(place / f"{key}.lock"):
                if not record.exists():
                    with scratch_directory(place) as scratch:
                        make_public_directory(scratch / key)
                        write_json(scratch / key / record.name, asdict(make(scratch / key / "cluster")))
                        sync_filesystem(scratch / key)
                        remove_tree(place / key)
                        (scratch / key).rename(place / key)
                os.utime(record)
            self._made[key] = Template(place / key / "cluster", Contents(**json.loads(record.read_text())))
        return self._made[key]


def _key(recipe: object) -> str:
    return digest_of([_CACHE_VERSION, server_account().uid, recipe])


def _is_edited(variant: Variant) -> bool:
    return os.path.isdir(variant.spec.source)


def _create_cluster(variant: Variant, directory: Path) -> None:
    # Releases differ in their default, and checksums change both time and WAL.
    create_private_cluster(variant.install.bindir, directory, ["--data-checksums"], SUPERUSER)
