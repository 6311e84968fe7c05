"""What a forecast of the WAL says about smaller pages, beside the settings that need no conversion."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from pagelab.advice.alternatives import rarer_checkpoints
from pagelab.base.units import KB, short_size
from pagelab.forecast import WalForecast

SMALL_BLOCK = 4 * KB

_METHODS = ("lz4", "zstd", "pglz")  # The one that costs the least time comes first.
_AS_GOOD_PERCENT = 5  # This is well within the forecast's error.


class WalSavings(NamedTuple):
    """Each figure is a change of the WAL in percent, so a saving is negative."""

    image_percent: float
    at_small_block: float
    by_method: dict[str, float]
    by_spacing: dict[int, float]

    @classmethod
    def of(cls, wal: WalForecast) -> Self:
        def change(wal_bytes: int) -> float:
            return 100 * (wal_bytes / wal.wal_bytes - 1)

        compressed = wal.at(wal.block_size).with_compression
        return cls(
            100 * wal.image_bytes / wal.wal_bytes,
            change(wal.at(SMALL_BLOCK).wal_bytes),
            {
                name: change(compressed[name])
                for name in _METHODS
                if name in compressed and name != wal.wal_compression
            },
            {each.factor: change(each.wal_bytes) for each in wal.rarer_checkpoints},
        )

    def describe(self) -> str:
        changes = [f"{self.at_small_block:+.0f}% at {short_size(SMALL_BLOCK)}"]
        changes += [f"{change:+.0f}% with {name}" for name, change in self.by_method.items()]
        changes += [
            f"{change:+.0f}% with checkpoints {factor} times as far apart"
            for factor, change in self.by_spacing.items()
        ]
        return (
            f"Page images are {self.image_percent:.0f}% of the WAL that was read. It would change by "
            f"{', '.join(changes)}."
        )

    def settings_as_good(self, settings: Mapping[str, str]) -> dict[str, str]:
        """Return the cheapest change of settings that saves as much as small pages, if any does."""
        enough = min(self.at_small_block + _AS_GOOD_PERCENT, -_AS_GOOD_PERCENT)
        choices = [{"wal_compression": name} for name, change in self.by_method.items() if change <= enough]
        choices += [
            rarer_checkpoints(settings, factor)
            for factor, change in self.by_spacing.items()
            if change <= enough
        ]
        return next(iter(choices), {})
