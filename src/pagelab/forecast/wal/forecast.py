"""`pagelab forecast wal`: read the WAL once, then add up its relations at each block size."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pagelab.base.units import short_size
from pagelab.errors import Refused
from pagelab.forecast.wal.coverage import Floats
from pagelab.forecast.wal.cycles import SPACINGS, Cycles
from pagelab.forecast.wal.kernels import records
from pagelab.forecast.wal.names import Names, read_names
from pagelab.forecast.wal.resizing import Resized, resize
from pagelab.forecast.wal.segments import WalFormat, find_segments, format_lsn, parse_lsn
from pagelab.forecast.wal.stream import Gap, WalStream
from pagelab.geometry import BLOCK_SIZES
from pagelab.progress import Progress, reporting_to
from pagelab.storage import announce_compilation

_LAST_LSN = (1 << 63) - 1
_NOTABLE_SHARE = 0.1


@dataclass(frozen=True)
class WalAtSize:
    """`wal_bytes` and `image_bytes` are with the wal_compression that the WAL was written with."""

    block_size: int
    wal_bytes: int
    image_bytes: int
    scaled_percent: float  # The share of `wal_bytes` that could not be counted page by page.
    with_compression: dict[str, int]  # `wal_bytes` for each value of wal_compression.


@dataclass(frozen=True)
class WalAtSpacing:
    """The WAL at its own block size, if checkpoints had been `factor` times as far apart."""

    factor: int
    wal_bytes: int
    image_bytes: int


@dataclass(frozen=True)
class RelationWal:
    name: str | None
    database: str | None
    tablespace_oid: int
    database_oid: int
    file_number: int
    wal_bytes: int
    image_bytes: int
    sizes: tuple[WalAtSize, ...]
    rarer_checkpoints: tuple[WalAtSpacing, ...]


@dataclass(frozen=True)
class WalForecast:
    major: int
    block_size: int
    wal_block_size: int
    wal_compression: str
    start_lsn: str
    end_lsn: str
    timelines: tuple[int, ...]
    gaps: tuple[Gap, ...]
    records: int
    checkpoint_cycles: int
    wal_bytes: int
    image_bytes: int
    sizes: tuple[WalAtSize, ...]
    rarer_checkpoints: tuple[WalAtSpacing, ...]
    relations: tuple[RelationWal, ...]  # The one with the most WAL comes first.
    warnings: tuple[str, ...]

    def at(self, block_size: int) -> WalAtSize:
        return self.sizes[BLOCK_SIZES.index(block_size)]


def forecast_wal(
    directory: str | os.PathLike[str],
    *,
    start: str | None = None,
    end: str | None = None,
    cluster: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> WalForecast:
    """Forecast the WAL in `directory` at every block size, with compression, and with rarer checkpoints."""
    start_lsn, end_lsn = (
        parse_lsn(start) if start else 0,
        min(parse_lsn(end), _LAST_LSN) if end else _LAST_LSN,
    )
    if start_lsn >= end_lsn:
        raise Refused("the start is not before the end", hint="Give the lower LSN as --start.")
    with reporting_to(progress), announce_compilation():
        wal_format, segments = find_segments(Path(directory))
        names = Names() if cluster is None else read_names(cluster)
        if names.system_identifier not in (None, wal_format.system_identifier):
            raise Refused(
                f'the WAL in "{directory}" is from another cluster',
                detail=(
                    f"Its system identifier is {wal_format.system_identifier}, not {names.system_identifier}."
                ),
                hint="Give the cluster that wrote it, or a standby or backup of that.",
            )
        stream = WalStream(wal_format, segments, start_lsn, end_lsn)
        cycles = Cycles(wal_format, names.blocks, names.block_size)
        for batch in stream.batches():
            cycles.add(batch)
        cycles.finish()
        if not stream.totals["records"]:
            if stream.unreadable:
                raise stream.unreadable[0]
            last = segments[-1].lsn + wal_format.segment_bytes
            raise Refused(
                f'there are no WAL records in "{directory}"' + (" in that range" if start or end else ""),
                detail=f"Its segments are named for {format_lsn(segments[0].lsn)} to {format_lsn(last)}.",
                hint="Choose a range that the server has written and not yet recycled.",
            )
        return _Summary(wal_format, stream, cycles, names).forecast()


class _Summary:
    """Holds the figures as arrays, with an element for each relation."""

    def __init__(self, wal_format: WalFormat, stream: WalStream, cycles: Cycles, names: Names) -> None:
        self._format, self._stream, self._cycles, self._names = wal_format, stream, cycles, names
        self._relations = cycles.relations
        self._method = int(np.argmax(cycles.images.stored_by_method[1:])) + 1
        if not cycles.images.stored_by_method[self._method]:
            self._method = records.UNCOMPRESSED
        self._methods = range(
            len(records.METHOD_NAMES) if wal_format.major.has_wal_compression_methods else 2
        )
        self._resized = {
            size: resize(self._relations, cycles.sums, cycles.block_size, size) for size in BLOCK_SIZES
        }
        # The images that were read compressed show how far the sample's ratio is off.
        stored_ratios = self._relations["stored_bytes"] / np.maximum(self._relations["image_bytes"], 1)
        correction = stored_ratios / self._ratios(self._method, cycles.block_size)
        self._images = {
            (size, method): resized.image_bytes
            * self._ratios(method, size)
            * (correction if method == self._method else 1)
            for size, resized in self._resized.items()
            for method in self._methods
        }
        self._spacings = [factor for factor in SPACINGS if factor <= cycles.longest_run]

    def forecast(self) -> WalForecast:
        totals, relations = self._stream.totals, self._relations
        by_relation = relations["record_bytes"] + relations["stored_bytes"]
        other_bytes = int(totals["wal_bytes"] - by_relation.sum())  # Commits, for example, name no relation.
        return WalForecast(
            major=self._format.major.number,
            block_size=self._cycles.block_size,
            wal_block_size=self._format.wal_block_size,
            wal_compression=records.METHOD_NAMES[self._method],
            start_lsn=format_lsn(self._format.lsn_of(int(totals["first_position"]))),
            end_lsn=format_lsn(self._format.lsn_of(int(totals["end_position"]))),
            timelines=tuple(sorted(self._stream.timelines)),
            gaps=tuple(self._stream.gaps),
            records=int(totals["records"]),
            checkpoint_cycles=self._cycles.cycles,
            wal_bytes=int(totals["wal_bytes"]),
            image_bytes=int(relations["stored_bytes"].sum()),
            sizes=self._sizes(slice(None), other_bytes),
            rarer_checkpoints=self._rarer_checkpoints(slice(None), other_bytes),
            relations=tuple(map(self._relation, np.argsort(-by_relation, kind="stable").tolist())),
            warnings=tuple(self._warnings()),
        )

    def _ratios(self, method: int, block_size: int) -> Floats:
        ratios = self._cycles.images.compression_ratios(method, block_size)
        return np.array([ratios[key] for key in self._relations["key"].tolist()])

    def _sizes(self, chosen: slice, other_bytes: int) -> tuple[WalAtSize, ...]:
        def at(size: int, resized: Resized) -> WalAtSize:
            record_bytes = round(resized.record_bytes[chosen].sum()) + other_bytes
            images = {method: round(self._images[size, method][chosen].sum()) for method in self._methods}
            wal_bytes = record_bytes + images[self._method]
            each = resized.record_bytes[chosen] + self._images[size, self._method][chosen]
            scaled_percent = round(100 * float(each @ resized.scaled_share[chosen]) / max(wal_bytes, 1), 1)
            compressed = {records.METHOD_NAMES[method]: record_bytes + images[method] for method in images}
            return WalAtSize(size, wal_bytes, images[self._method], scaled_percent, compressed)

        return tuple(at(size, resized) for size, resized in self._resized.items())

    def _rarer_checkpoints(self, chosen: slice, other_bytes: int) -> tuple[WalAtSpacing, ...]:
        relations = self._relations[chosen]
        record_bytes = int(relations["record_bytes"].sum()) + other_bytes
        images = relations["stored_bytes"].sum() - self._cycles.sums["spared"][chosen].sum(axis=0)
        found = zip(self._spacings, map(round, images), strict=False)
        return tuple(
            WalAtSpacing(factor, record_bytes + image_bytes, image_bytes) for factor, image_bytes in found
        )

    def _relation(self, number: int) -> RelationWal:
        relation, chosen = self._relations[number], slice(number, number + 1)
        database_oid, file_number = divmod(int(relation["key"]) % (1 << 64), 1 << 32)
        return RelationWal(
            name=self._names.relations.get(int(relation["key"])),
            database=self._names.databases.get(database_oid),
            tablespace_oid=int(relation["tablespace"]),
            database_oid=database_oid,
            file_number=file_number,
            wal_bytes=int(relation["record_bytes"] + relation["stored_bytes"]),
            image_bytes=int(relation["stored_bytes"]),
            sizes=self._sizes(chosen, 0),
            rarer_checkpoints=self._rarer_checkpoints(chosen, 0),
        )

    def _warnings(self) -> Iterator[str]:
        relations, gaps = self._relations, self._stream.gaps
        yield from self._names.warnings
        for error in self._stream.unreadable[:1]:
            count = len(self._stream.unreadable)
            yield (
                f"Segments that could not be read to their end: {count}. The first: {error.message}. "
                f"{error.detail}"
            )
        if gaps:
            yield (
                f"The WAL is missing or damaged in {len(gaps)} "
                f"{'place' if len(gaps) == 1 else 'places'}, first "
                f"from {gaps[0].start_lsn} to {gaps[0].end_lsn}. The figures are for the rest."
            )
        if not self._cycles.images.block_size:
            assumed = (
                ""
                if self._names.block_size
                else f" It is taken to be from {short_size(self._cycles.block_size)} blocks."
            )
            yield (
                "This WAL has no page images, as with full_page_writes off, so the block size matters "
                f"little.{assumed}"
            )
        elif relations["unplaced_references"].sum() > _NOTABLE_SHARE * relations["references"].sum():
            yield (
                "Many records change pages whose images lie before the start, so they could not be placed. "
                "Start at a checkpoint, or read more checkpoint cycles."
            )
        weights = relations["record_bytes"] + relations["stored_bytes"]
        moving = [
            size
            for size, each in self._resized.items()
            if each.moved_share @ weights > _NOTABLE_SHARE * weights.sum()
        ]
        if moving:
            yield (
                f"At {', '.join(map(short_size, moving))}, many values would move into or out of "
                "TOAST. That also "
                "changes which are compressed and what an update must log, so measure before you rely on "
                "these sizes."
            )
        if not self._spacings:
            yield "Rarer checkpoints can be forecast only from WAL that spans two checkpoint cycles or more."
