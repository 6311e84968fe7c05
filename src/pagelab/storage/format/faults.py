"""Lists what can be wrong with a page. Kernels return a fault as one negative number, which Python words."""

from dataclasses import dataclass

from pagelab.errors import Corrupt
from pagelab.storage.kernels.jit import inline

NO_FAULT = 0

BAD_CHECKSUM = 1
HALF_NEW_PAGE = 2
BAD_PAGE_FLAGS = 3
BAD_PAGE_BOUNDS = 4
BAD_PAGE_VERSION = 5
BAD_SPECIAL_AREA = 6
TOO_MANY_LINE_POINTERS = 7
BAD_LINE_POINTER = 8
BAD_REDIRECT = 9
BAD_ROW_HEADER = 10
MOVED_ROW = 11
FUTURE_XID = 12
UNKNOWN_MULTIXACT = 13
BAD_MULTIXACT = 14
CHAIN_LOOP = 15
LOG_SEGMENT_MISSING = 16
LOG_SEGMENT_WANTED = 17  # This is not damage: the kernel asks Python to read the segment and call again.
ROW_WITHOUT_ROOT = 18
BAD_VALUES = 19
FOREIGN_POINTER = 20
BAD_CHUNK = 21
BAD_TREE_PAGE = 22
BAD_INDEX_ENTRY = 23
BAD_GIN_PAGE = 24
BAD_POSTING_LIST = 25
LINK_OUT_OF_INDEX = 26
SECOND_LINK = 27
CHILD_WITHOUT_SIBLING = 28
UNREADABLE_PAGE = 29
UNKNOWN_BUCKET = 30
MISPLACED_HASH_CODE = 31

_REASONS = {
    BAD_CHECKSUM: "The checksum does not match: the page's contents give {subject}.",
    HALF_NEW_PAGE: "The header says that the page was never used, but it is not all zeros.",
    BAD_PAGE_FLAGS: "The header has the unknown flags {subject:#06x}.",
    BAD_PAGE_BOUNDS: "The header's lower, upper and special bounds are out of order or outside the page.",
    BAD_PAGE_VERSION: "The header gives the wrong page size or layout version ({subject:#06x}).",
    BAD_SPECIAL_AREA: "The page has a special area of {subject} bytes, which is wrong for this relation.",
    TOO_MANY_LINE_POINTERS: "The page has {subject} line pointers, more than a heap page can.",
    BAD_LINE_POINTER: "Line pointer {offset} has an impossible position or length.",
    BAD_REDIRECT: "Line pointer {offset} redirects to {subject}, which is not a heap-only row.",
    BAD_ROW_HEADER: "Row {offset} has an impossible header length ({subject} bytes).",
    MOVED_ROW: "Row {offset} is marked as being moved by the VACUUM FULL of PostgreSQL 8.4 or older.",
    FUTURE_XID: "Row {offset} names transaction {subject}, which has not begun.",
    UNKNOWN_MULTIXACT: "Row {offset} names multixact {subject}, which is outside the cluster's range.",
    BAD_MULTIXACT: "Row {offset} names multixact {subject}, whose entry in pg_multixact is damaged.",
    CHAIN_LOOP: "The HOT chain that starts at line pointer {offset} is a loop.",
    LOG_SEGMENT_MISSING: 'Row {offset} needs "{subject}", which is missing or cut short.',
    ROW_WITHOUT_ROOT: "The page has {subject} live rows, but its HOT chains do not lead to exactly those.",
    BAD_VALUES: "A row's values do not match the columns of its table.",
    FOREIGN_POINTER: "A row points into relation {subject}, which is not its TOAST table.",
    BAD_CHUNK: "A row is not a valid chunk of a TOAST value or a large object.",
    BAD_TREE_PAGE: "A link leads to this page, but it is not a B-tree page of level {subject}.",
    BAD_INDEX_ENTRY: "Entry {offset} has an impossible length or form.",
    BAD_GIN_PAGE: "A link leads to this page, but it is not the kind of GIN page that belongs there.",
    BAD_POSTING_LIST: "The page's TIDs cannot be decoded, or are out of order.",
    LINK_OUT_OF_INDEX: "A link leads to this block, which the index does not have.",
    SECOND_LINK: "More than one link leads to this page.",
    CHILD_WITHOUT_SIBLING: "Its parent leads to the page, but no sibling does.",
    UNREADABLE_PAGE: "Reading failed.",
    UNKNOWN_BUCKET: "The page belongs to bucket {subject}, which the index does not have.",
    MISPLACED_HASH_CODE: "The hash code of entry {offset} is out of order, or not one of bucket {subject}.",
}

_KIND_BITS, _OFFSET_BITS = 8, 16


@inline
def fault(kind: int, subject: int) -> int:
    """Encode a fault. `subject` is the number that its message quotes."""
    return -(kind | subject << (_KIND_BITS + _OFFSET_BITS))


@inline
def at_offset(code: int, offset: int) -> int:
    return code - (offset << _KIND_BITS)


@inline
def fault_kind(code: int) -> int:
    return -code & ((1 << _KIND_BITS) - 1)


def fault_subject(code: int) -> int:
    return -code >> (_KIND_BITS + _OFFSET_BITS)


def fault_reason(code: int, subject: object) -> str:
    offset = -code >> _KIND_BITS & ((1 << _OFFSET_BITS) - 1)
    return _REASONS[fault_kind(code)].format(offset=offset, subject=subject)


@dataclass(frozen=True)
class Damage:
    """A damaged block. As in PostgreSQL's messages, `block` counts across the segment files of the fork."""

    file: str
    block: int
    reason: str

    @property
    def place(self) -> str:
        return f'block {self.block} of "{self.file}"'


RESTORE_HINT = "Restore the cluster from a backup. Copy the directory before you try any repair."


class DamagedBlock(Corrupt):
    def __init__(self, damage: Damage) -> None:
        super().__init__(f"cannot read {damage.place}", detail=damage.reason, hint=RESTORE_HINT)
        self.damage = damage


class DamagedCatalog(Corrupt):
    """A system catalog cannot be read, or contradicts another. A shared catalog has no `database`."""

    def __init__(self, catalog: str, database: str | None, cause: Corrupt) -> None:
        place = "" if database is None else f' in database "{database}"'
        super().__init__(
            f"catalog {catalog}{place} is damaged: {cause.message}", detail=cause.detail, hint=RESTORE_HINT
        )
        self.catalog, self.database = catalog, database


def damaged_file(path: object, detail: str) -> Corrupt:
    """Return the error for a damaged file that is not made of blocks."""
    return Corrupt(f'"{path}" is damaged', detail=detail, hint=RESTORE_HINT)
