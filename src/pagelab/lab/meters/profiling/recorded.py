"""The stored format of a profile: counts of samples, and the code in which they were taken."""

from typing import TypedDict

KERNEL = "kernel"
KERNEL_MARK = "_[k]"  # Ends the name of a kernel function, as flame graph tools expect.
PARTIAL_STACK = "[partial stack]"  # The root of a stack that could not be unwound to main.


class RecordedInstruction(TypedDict):
    address: str  # Such as heapgettup+0x4c.
    text: str
    samples: int
    file: str  # These four are empty or zero where they are not known.
    line: int
    source: str
    inlined_from: str


class Listing(TypedDict):
    is_present: bool  # False if the binary names all its functions, and this is not one.
    hottest: list[RecordedInstruction]
    divisions: list[RecordedInstruction]


class RecordedSide(TypedDict):
    label: str
    operations: list[int]  # There is one count for each pass.
    samples: dict[str, list[int]]  # For each function, this has its count of samples in each pass.
    modules: dict[str, str]  # This maps each function to its program or library.
    stacks: dict[str, int]  # The number of samples, by folded stack.
    listings: dict[str, Listing]  # It has each suspect function whose code could be read.
    warnings: list[str]


class Recorded(TypedDict):
    per: str  # "operation" or "transaction".
    sample_seconds: float
    stack_seconds: float
    sides: dict[str, RecordedSide]  # The key is the variant's position.
    warnings: list[str]
