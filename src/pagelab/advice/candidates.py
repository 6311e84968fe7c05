"""The candidate sizes, which are compared with a cluster's present block size and WAL block size."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from pagelab.base.units import short_size
from pagelab.build import Spec, parse_spec
from pagelab.errors import Refused


class BlockSizes(NamedTuple):
    block_size: int
    wal_block_size: int

    @classmethod
    def of(cls, spec: Spec) -> "BlockSizes":
        return cls(spec.block_size, spec.wal_block_size)

    @property
    def spec(self) -> str:
        return f"block={short_size(self.block_size)},wal-block={short_size(self.wal_block_size)}"

    def label(self, baseline: "BlockSizes") -> str:
        block, wal = map(short_size, self)
        return block if self.wal_block_size == baseline.wal_block_size else f"{block}, WAL {wal}"

    def variant(self, baseline: "BlockSizes") -> str:
        return f"{self.spec},name={self.label(baseline)}"


def parse_candidates(texts: Iterable[str], baseline: BlockSizes) -> list[BlockSizes]:
    """Parse the values of --candidate, and drop the baseline. A size that is not given is the baseline's."""
    candidates = []
    for text in [texts] if isinstance(texts, str) else texts:
        spec = parse_spec(baseline.spec, text)
        if spec != replace(Spec(), **BlockSizes.of(spec)._asdict()):
            raise Refused(
                f'the candidate "{text}" names something other than block sizes',
                hint="Write it like 4k, wal-block=4k or 4k,wal-block=4k. `pagelab compare` takes any SPEC.",
            )
        candidates.append(BlockSizes.of(spec))
    others = [sizes for sizes in dict.fromkeys(candidates) if sizes != baseline]
    if candidates and not others:
        raise Refused(f"{baseline.label(baseline)} is the baseline already", hint="Name another size.")
    return others
