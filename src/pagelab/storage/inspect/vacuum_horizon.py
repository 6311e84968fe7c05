"""Computes a relation's xmin horizon, which decides the deleted rows that VACUUM would have to keep."""

from pagelab.storage.files.data_directory import DataDirectory
from pagelab.storage.files.page_reader import HeapRules
from pagelab.storage.format.page import SEQUENCE_SPECIAL_BYTES
from pagelab.storage.relations.relation import FIRST_UNPINNED_OID, Relation
from pagelab.storage.visibility.transaction_status import INVALID_XID


def heap_rules(directory: DataDirectory, relation: Relation) -> HeapRules:
    special_bytes = SEQUENCE_SPECIAL_BYTES if relation.kind == "sequence" else 0
    return HeapRules(special_bytes, _horizon(directory, relation))


def _horizon(directory: DataDirectory, relation: Relation) -> int:
    database = relation.database
    held = [
        prepared.xid
        for prepared in directory.prepared
        if database is None or prepared.database_oid == database.oid
    ]
    held += [slot.xmin for slot in directory.slots]
    if relation.oid < FIRST_UNPINNED_OID or relation.switch_option("user_catalog_table", False):
        held += [slot.catalog_xmin for slot in directory.slots]
    next_xid = directory.history.next_xid
    return max(filter(None, held), key=lambda xid: _age(xid, next_xid), default=INVALID_XID)


def _age(xid: int, next_xid: int) -> int:
    return (next_xid - xid + 2**31) % 2**32 - 2**31
