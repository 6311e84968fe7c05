"""All that pagelab knows about the differences between PostgreSQL's major versions.

To add a major, add a row to MAJORS: a copy of the row before it, with whatever has changed.
tests/pgdata/test_majors.py checks the row against a real build. Other code asks for a capability or a layout
by name, and never compares version numbers.
"""

from typing import NamedTuple

# The struct format and the offset of each field that is read from pg_control.
_CONTROL_FIELDS = {
    "system_identifier": ("Q", 0),
    "state": ("I", 16),
    "checkpoint_lsn": ("Q", 32),
    "redo_lsn": ("Q", 40),
    "timeline": ("I", 48),
    "next_full_xid": ("Q", 64),
    "next_oid": ("I", 72),
    "next_multi": ("I", 76),
    "next_multi_offset": ("I", 80),
    "oldest_xid": ("I", 84),
    "oldest_multi": ("I", 92),
    "checkpoint_time": ("q", 104),
    "oldest_commit_timestamp_xid": ("I", 112),
    "newest_commit_timestamp_xid": ("I", 116),
    "max_align": ("I", 204),
    "wal_segment_bytes": ("I", 228),
    "name_bytes": ("I", 232),
    "index_max_keys": ("I", 236),
    "toast_chunk_bytes": ("I", 240),
    "large_object_chunk_bytes": ("I", 244),
    "float8_by_value": ("?", 248),
    "checksum_version": ("I", 252),
}


class Major(NamedTuple):
    """One row of the table. The defaults describe PostgreSQL 14, the oldest that pagelab can measure."""

    number: int = 14

    # pagelab reads a major's files only if its row has these two numbers from pg_control.
    control_version: int = 0
    catalog_version: int = 0
    control_fields: dict[str, tuple[str, int]] = _CONTROL_FIELDS

    # The programs, and the options that take a value, that have been added since PostgreSQL 15.
    # dispatch/arguments.py explains how the options are written.
    added_programs: tuple[str, ...] = ()
    added_options: tuple[str, ...] = ()

    # The layouts of the catalogs through which all others are found, as formats of the struct module.
    # pg_class yields the fields of `_ClassRow` in storage/catalog/relation_files.py. pg_attribute yields
    # attrelid, attname, atttypid, attlen, attnum, atttypmod, attalign, attstorage and attisdropped.
    filenode_map_slots: int = 62
    pg_class_format: str = "<I64sI12xIIII8xIx?cc24x"
    pg_class_relacl_column: int = 30  # Columns are counted from 0.
    aclitem_alignment: int = 4
    pg_attribute_format: str = "<I64sI4xhh8xixcc6x?"
    database_locale_column: str = "daticulocale"
    collation_locale_column: str = "colliculocale"

    # What the server and its programs can do.
    flushes_statistics_on_demand: bool = False
    builds_with_meson: bool = False
    has_direct_io: bool = False
    has_io_workers: bool = False
    has_segments_under_a_gigabyte: bool = False
    has_checksums_by_default: bool = False
    records_char_signedness: bool = False
    counts_wal_io: bool = False
    has_login_triggers: bool = False  # The setting event_triggers came with them.
    checks_gin_indexes: bool = False
    searches_path_for_libdir: bool = False  # '$libdir/name' is looked for on dynamic_library_path.
    has_membership_options: bool = False  # GRANT role takes INHERIT and SET.
    must_publish_whole_identity: bool = False  # An unpublished generated column in it makes UPDATE fail.
    replication_origins_setting: str = "max_replication_slots"

    # The view that counts checkpoints, and its columns for the timed and the requested ones.
    checkpoint_statistics: tuple[str, str, str] = ("pg_stat_bgwriter", "checkpoints_timed", "checkpoints_req")

    # The format of the WAL.
    wal_page_magic: int = 0xD10D
    has_wal_compression_methods: bool = False  # Without them, page images can only be compressed by pglz.
    has_one_prune_record: bool = False  # Pruning, freezing and VACUUM's second pass share a record format.

    # How sorts and VACUUM spend their memory.
    has_merge_passes: bool = False  # The polyphase merge of earlier majors has none.
    has_small_chunk_headers: bool = False
    sorts_single_values_by_reference: bool = False
    sorts_in_bump_context: bool = False
    first_minor_counting_sorted_values: int = 0  # Earlier ones do not count them against work_mem.
    keeps_dead_tids_in_tree: bool = False
    tid_tree_has_iteration_context: bool = False


_14 = Major()
_15 = _14._replace(
    number=15,
    wal_page_magic=0xD110,
    has_wal_compression_methods=True,
    control_version=1300,
    catalog_version=202209061,
    flushes_statistics_on_demand=True,
    has_merge_passes=True,
)
_16 = _15._replace(
    number=16,
    wal_page_magic=0xD113,
    catalog_version=202307071,
    added_options=("initdb c set icu-rules", "pg_waldump save-fullpage"),
    filenode_map_slots=64,
    aclitem_alignment=8,
    pg_attribute_format="<I64sIhh4xi3xcc6x?",
    builds_with_meson=True,
    has_direct_io=True,
    has_membership_options=True,
    has_segments_under_a_gigabyte=True,
    has_small_chunk_headers=True,
    sorts_single_values_by_reference=True,
)
_17 = _16._replace(
    number=17,
    wal_page_magic=0xD116,
    has_one_prune_record=True,
    checkpoint_statistics=("pg_stat_checkpointer", "num_timed", "num_requested"),
    control_version=1700,
    catalog_version=202406281,
    added_programs=("pg_combinebackup", "pg_createsubscriber", "pg_walsummary"),
    added_options=(
        *_16.added_options,
        *(f"{program} sync-method" for program in ("initdb", "pg_checksums", "pg_rewind", "pg_upgrade")),
        "initdb builtin-locale",
        "pg_combinebackup o T manifest-checksums output sync-method tablespace-mapping",
        "pg_createsubscriber d D p P s t U config-file database pgdata publication publisher-server "
        "recovery-timeout replication-slot socketdir subscriber-port subscriber-username subscription",
    ),
    database_locale_column="datlocale",
    collation_locale_column="colllocale",
    has_login_triggers=True,
    sorts_in_bump_context=True,
    first_minor_counting_sorted_values=12,
    keeps_dead_tids_in_tree=True,
    tid_tree_has_iteration_context=True,
)
_18 = _17._replace(
    number=18,
    wal_page_magic=0xD118,
    control_version=1800,
    catalog_version=202506291,
    control_fields=_17.control_fields | {"char_is_signed": ("?", 256)},
    added_options=(
        *_17.added_options,
        "pg_createsubscriber clean",
        "pg_resetwal char-signedness",
        "pg_upgrade set-char-signedness",
        "pg_verifybackup F format",
    ),
    pg_class_format="<I64sI12xIIII12xIx?cc24x",
    pg_class_relacl_column=31,
    pg_attribute_format="<I64sIhhi3xcc6x?",
    has_checksums_by_default=True,
    records_char_signedness=True,
    counts_wal_io=True,
    checks_gin_indexes=True,
    has_io_workers=True,
    must_publish_whole_identity=True,
    searches_path_for_libdir=True,
    replication_origins_setting="max_active_replication_origins",
    tid_tree_has_iteration_context=False,
    first_minor_counting_sorted_values=7,
)
MAJORS = (_14, _15, _16, _17, _18)

READABLE_MAJORS = tuple(major.number for major in MAJORS if major.catalog_version)
OLDEST_MAJOR, NEWEST_MAJOR = MAJORS[0].number, MAJORS[-1].number
READABLE_RANGE = f"{READABLE_MAJORS[0]} to {NEWEST_MAJOR}"


def major_version(number: int) -> Major:
    """Return a major's row. One that is newer than the table is taken to be like the newest in it."""
    return next((major for major in reversed(MAJORS) if major.number <= number), MAJORS[0])
