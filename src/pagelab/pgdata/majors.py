"""All that pagelab knows about the differences between PostgreSQL's major versions.

To add a major, add its row: the row before it, with whatever has changed. Other code asks for a capability
or a layout by name, and never compares version numbers.
"""

from typing import NamedTuple


class Major(NamedTuple):
    """The defaults describe PostgreSQL 14, the oldest major that pagelab can measure."""

    number: int = 14

    # pagelab builds a major and reads its files only if the row has these two numbers from pg_control.
    control_version: int = 0
    catalog_version: int = 0

    # The layouts of the catalogs that lead to all others. The formats are those of the struct module.
    filenode_map_slots: int = 62
    pg_class_format: str = "<I64sI12xIIII8xIx?cc24x"
    pg_class_relacl_column: int = 30  # Counted from 0.
    aclitem_alignment: int = 4
    pg_attribute_format: str = "<I64sI4xhh8xixcc6x?"
    database_locale_column: str = "daticulocale"
    collation_locale_column: str = "colliculocale"

    # What the server and its programs can do.
    flushes_statistics_on_demand: bool = False
    has_direct_io: bool = False
    has_segments_under_a_gigabyte: bool = False
    has_checksums_by_default: bool = False
    records_char_signedness: bool = False
    counts_wal_io: bool = False
    searches_path_for_libdir: bool = False  # '$libdir/name' is looked for on dynamic_library_path.
    replication_origins_setting: str = "max_replication_slots"

    # How sorts and VACUUM spend their memory.
    has_merge_passes: bool = False  # The polyphase merge of earlier majors has none.
    has_small_chunk_headers: bool = False
    sorts_single_values_by_reference: bool = False
    sorts_in_bump_context: bool = False
    keeps_dead_tids_in_tree: bool = False
    tid_tree_has_iteration_context: bool = False


_14 = Major()
_15 = _14._replace(
    number=15,
    control_version=1300,
    catalog_version=202209061,
    flushes_statistics_on_demand=True,
    has_merge_passes=True,
)
_16 = _15._replace(
    number=16,
    catalog_version=202307071,
    filenode_map_slots=64,
    aclitem_alignment=8,
    pg_attribute_format="<I64sIhh4xi3xcc6x?",
    has_direct_io=True,
    has_segments_under_a_gigabyte=True,
    has_small_chunk_headers=True,
    sorts_single_values_by_reference=True,
)
_17 = _16._replace(
    number=17,
    control_version=1700,
    catalog_version=202406281,
    database_locale_column="datlocale",
    collation_locale_column="colllocale",
    sorts_in_bump_context=True,
    keeps_dead_tids_in_tree=True,
    tid_tree_has_iteration_context=True,
)
_18 = _17._replace(
    number=18,
    control_version=1800,
    catalog_version=202506291,
    pg_class_format="<I64sI12xIIII12xIx?cc24x",
    pg_class_relacl_column=31,
    pg_attribute_format="<I64sIhhi3xcc6x?",
    has_checksums_by_default=True,
    records_char_signedness=True,
    counts_wal_io=True,
    searches_path_for_libdir=True,
    replication_origins_setting="max_active_replication_origins",
    tid_tree_has_iteration_context=False,
)
MAJORS = (_14, _15, _16, _17, _18)

READABLE_MAJORS = tuple(major.number for major in MAJORS if major.catalog_version)
OLDEST_MAJOR, NEWEST_MAJOR = MAJORS[0].number, MAJORS[-1].number
READABLE_RANGE = f"{READABLE_MAJORS[0]} to {NEWEST_MAJOR}"


def major_version(number: int) -> Major:
    """Return a major's row. One that is newer than the table is taken to be like the newest in it."""
    return next((major for major in reversed(MAJORS) if major.number <= number), MAJORS[0])
