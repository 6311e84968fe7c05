"""The sizes that are weighed against the one in hand."""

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
        has_own_wal = self.wal_block_size != baseline.wal_block_size
        return short_size(self.block_size) + f", WAL {short_size(self.wal_block_size)}" * has_own_wal

    def variant(self, baseline: "BlockSizes") -> str:
        return f"{self.spec},name={self.label(baseline)}"


def parse_candidates(texts: Iterable[str], baseline: BlockSizes) -> list[BlockSizes]:
    """What a text leaves out stays as in the baseline, which is itself no candidate."""
    candidates = []
    for text in [texts] if isinstance(texts, str) else texts:
        spec = parse_spec(baseline.spec, text)
        if spec != replace(Spec(), **BlockSizes.of(spec)._asdict()):
            raise Refused(
                f'the candidate "{text}" is more than a size',
                hint="Write it like 4k, wal-block=4k or 4k,wal-block=4k. `pagelab compare` takes any SPEC.",
            )
        candidates.append(BlockSizes.of(spec))
    others = [sizes for sizes in dict.fromkeys(candidates) if sizes != baseline]
    if candidates and not others:
        raise Refused(
            f"{baseline.label(baseline)} is what the candidates are compared with", hint="Name another size."
        )
    return others
