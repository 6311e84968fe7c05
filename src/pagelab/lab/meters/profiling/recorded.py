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
    operations: list[int]  # One count for each pass.
    samples: dict[str, list[int]]  # By function, in each pass.
    modules: dict[str, str]  # By function.
    stacks: dict[str, int]  # The number of samples, by folded stack.
    listings: dict[str, Listing]  # By function, for the suspects whose code could be read.
    warnings: list[str]


class Recorded(TypedDict):
    per: str  # "operation" or "transaction".
    sample_seconds: float
    stack_seconds: float
    sides: dict[str, RecordedSide]  # By the variant's position.
    warnings: list[str]
