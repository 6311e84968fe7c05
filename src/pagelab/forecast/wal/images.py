"""Decompresses page images, and estimates from a sample of them what wal_compression would save."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import lz4.block
import numpy as np

from pagelab.errors import Corrupt
from pagelab.forecast.wal.kernels import pglz, records
from pagelab.forecast.wal.stream import Batch
from pagelab.geometry import BLOCK_SIZES
from pagelab.storage import PD_LOWER, PD_PAGESIZE_VERSION, PD_UPPER, PGLZ, Bytes, expand

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MOST_SAMPLED = 256
_PGLZ_WORST_RATIO = 0.75  # The server keeps an image as it is unless pglz saves a quarter.


class Images:
    def __init__(self) -> None:
        self.block_size = 0  # It is learnt from the first image.
        self.stored_by_method = np.zeros(len(records.METHOD_NAMES))
        self._expanded = np.zeros(0, np.uint8)
        self._random = np.random.default_rng(0)
        self._sample: list[tuple[float, int, Bytes]] = []  # Each has its lot, its relation and the image.
        self._highest_lot = 1.0

    def expand(self, batch: Batch) -> Bytes:
        """Return a batch's compressed images, decompressed, and point their references into the result."""
        references = batch.references
        rows = np.flatnonzero(references["stored_bytes"])
        if not len(rows):
            return self._expanded
        if not self.block_size:
            self.block_size = _block_size_of(batch.content, references[rows[0]])
            self._expanded = np.zeros(
                (records.MOST_BATCH_IMAGES + records.MOST_RECORD_BLOCKS) * self.block_size, np.uint8
            )
        methods = references["method"][rows]
        self.stored_by_method += np.bincount(
            methods, references["stored_bytes"][rows], len(records.METHOD_NAMES)
        )
        if len(packed := rows[methods != records.UNCOMPRESSED]):
            places = self.block_size * np.arange(len(packed))
            fields = references[["method", "image_at", "stored_bytes", "hole_bytes"]][packed].tolist()
            for place, (method, at, stored_bytes, hole_bytes) in zip(places.tolist(), fields, strict=True):
                target = self._expanded[place : place + max(self.block_size - hole_bytes, 0)]
                if not _decompress(method, batch.content[at : at + stored_bytes], target):
                    raise _undecodable()
            references["image_at"][packed] = places
            references["image_bytes"][packed] = np.maximum(
                self.block_size - references["hole_bytes"][packed], 0
            )
        self._draw_sample(batch, rows)
        return self._expanded

    def compression_ratios(self, method: int, block_size: int) -> defaultdict[int, float]:
        """Return, for each relation, the share of its images' bytes that compression would leave."""
        by_relation = defaultdict(list)
        for _, relation, image in self._sample:
            by_relation[relation].append(image)
        sizes = {}
        for relation, images in by_relation.items():
            pieces = list(_resized(images, block_size / self.block_size))
            sizes[relation] = (
                sum(min(_COMPRESSORS[method](each), len(each)) for each in pieces),
                sum(map(len, pieces)),
            )
        ratios = {relation: after / before for relation, (after, before) in sizes.items()}
        mean = float(np.mean([ratios[relation] for _, relation, _ in self._sample])) if ratios else 1.0
        return defaultdict(lambda: mean, ratios)

    def _draw_sample(self, batch: Batch, rows: Any) -> None:
        """Give each image a random lot, and keep those with the lowest."""
        lots = self._random.random(len(rows))
        for lot, row in zip(lots[lots < self._highest_lot], rows[lots < self._highest_lot], strict=True):
            reference = batch.references[row]
            source = self._expanded if reference["method"] else batch.content
            image = source[reference["image_at"] : reference["image_at"] + reference["image_bytes"]]
            self._sample.append((lot, int(reference["relation"]), image.copy()))
        if len(self._sample) > _MOST_SAMPLED:
            self._sample = sorted(self._sample, key=lambda each: each[0])[:_MOST_SAMPLED]
            self._highest_lot = self._sample[-1][0]


def _resized(images: list[Bytes], ratio: float) -> Iterator[Bytes]:
    """Imitate the images of another block size, by joining images or by taking a part of each."""
    if ratio >= 1:
        yield from (np.concatenate(images[at : at + int(ratio)]) for at in range(0, len(images), int(ratio)))
        return
    for image in images:
        pointers = min(records.u16_at(image, PD_LOWER), len(image))
        items = len(image) - pointers
        yield np.concatenate(
            [image[: int(pointers * ratio) + 1], image[pointers : pointers + int(items * ratio)]]
        )


def _pglz_bytes(image: Bytes) -> int:
    size = pglz.pglz_bytes(image, np.empty(pglz.HASH_SLOTS, np.int64), np.empty(len(image), np.int64))
    return size if size < _PGLZ_WORST_RATIO * len(image) else len(image)


_COMPRESSORS: dict[int, Callable[[Bytes], int]] = {
    records.UNCOMPRESSED: len,
    records.PGLZ: _pglz_bytes,
    records.LZ4: lambda image: len(lz4.block.compress(image, store_size=False)),
    records.ZSTD: lambda image: len(zstd.compress(image.data)),
}


def _decompress(method: int, source: Bytes, target: Bytes) -> bool:
    """Tell whether the image filled `target` exactly."""
    if method == records.PGLZ:
        return expand(PGLZ, source, target)
    with suppress(lz4.block.LZ4BlockError, zstd.ZstdError):
        image = (
            lz4.block.decompress(source, len(target))
            if method == records.LZ4
            else zstd.decompress(source.data)
        )
        if len(image) == len(target):
            target.data[:] = image
            return True
    return False


def _block_size_of(content: Bytes, reference: Any) -> int:
    """WAL does not state its block size, but an image and its hole add up to it."""
    stored = content[reference["image_at"] : reference["image_at"] + reference["stored_bytes"]]
    hole_bytes = records.u16_at(stored, PD_UPPER) - records.u16_at(stored, PD_LOWER)
    stated_size = records.u16_at(stored, PD_PAGESIZE_VERSION) & 0xFF00
    for size in BLOCK_SIZES:
        if reference["method"] != records.UNCOMPRESSED:
            room = np.zeros(max(size - reference["hole_bytes"], 0), np.uint8)
            if _decompress(reference["method"], stored, room):
                return size
        elif size == (stated_size or len(stored)) and len(stored) in (size, size - hole_bytes):
            return size
    raise _undecodable()


def _undecodable() -> Corrupt:
    return Corrupt(
        "a page image in the WAL cannot be decoded",
        detail=(
            "Its record has a right CRC, so the server may be a modified PostgreSQL or may encrypt its pages."
        ),
    )
