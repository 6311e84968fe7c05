"""Parse the values of a sweep, which are written like 4MB..1GB, 1,2,8 or on,off."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from pagelab.base.units import exact_size, parse_seconds, parse_size
from pagelab.errors import Refused

MAX_AXES, MAX_VALUES, MAX_POINTS = 2, 64, 256

Unit = Literal["bytes", "seconds", ""]

_NUMBER = r"-?\d[\d_]{0,17}(?:\.\d+)?"
_RANGE = re.compile(r"(.*?)\s*\.\.\s*(.*)")


class Quantity(NamedTuple):
    amount: float
    unit: Unit

    def __str__(self) -> str:
        if self.unit == "bytes":
            return exact_size(round(self.amount))
        if self.unit == "seconds":
            return f"{self.amount:.0f}s" if self.amount % 1 == 0 else f"{self.amount * 1000:.12g}ms"
        return f"{self.amount:.0f}" if self.amount % 1 == 0 else f"{self.amount:.12g}"


def quantity(text: str) -> Quantity | None:
    if re.fullmatch(_NUMBER, text):
        return Quantity(float(text.replace("_", "")), "")
    with suppress(Refused):
        return Quantity(parse_size(text), "bytes")
    with suppress(Refused):
        return Quantity(parse_seconds(text), "seconds")
    return None


def quantities(values: Iterable[str]) -> list[Quantity]:
    """Parse the values, or return an empty list unless all are numbers of one unit. Zero needs no unit."""
    found = [quantity(value) for value in values]
    numbers = [each for each in found if each is not None]
    units = {each.unit for each in numbers if each.amount}
    return numbers if len(numbers) == len(found) and len(units) <= 1 else []


def in_order(values: Iterable[str]) -> list[str]:
    """Drop duplicates. Numbers are also sorted and normalised, while words keep their order."""
    given = list(dict.fromkeys(values))
    by_amount = {each.amount: str(each) for each in quantities(given)}
    return [by_amount[amount] for amount in sorted(by_amount)] or given


def expand(name: str, items: Iterable[str]) -> list[str]:
    values = in_order(value for item in items for value in _values_of(name, item))
    if not values or "" in values:
        raise Refused(f"the sweep of {name} lacks a value", hint=f"Write {name}=1,2,8 or {name}=1..64.")
    if len(values) > MAX_VALUES:
        raise Refused(f"the sweep of {name} has {len(values)} values", hint=f"Give at most {MAX_VALUES}.")
    return values


def range_ends(name: str, item: str) -> tuple[Quantity, Quantity] | None:
    """Return both ends of a range, or None if the item is a single value."""
    if not (match := _RANGE.fullmatch(item)):
        return None
    ends = quantities(match.groups())
    if not ends or not 0 < ends[0].amount <= ends[1].amount or "..." in item:
        raise Refused(
            f'"{item}" in the sweep of {name} is not a range',
            detail="A range doubles from a number above zero up to a larger one of the same kind.",
            hint="Write it like 4MB..1GB or 1..64, or list the values with commas.",
        )
    return ends[0], ends[1]


def _values_of(name: str, item: str) -> Iterator[str]:
    ends = range_ends(name, item)
    if ends is None:
        yield item
        return
    (amount, unit), last = ends
    while amount < last.amount:
        yield str(Quantity(amount, unit))
        amount *= 2
    yield str(last)
