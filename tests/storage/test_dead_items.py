import numpy as np
import pytest

from pagelab.errors import Refused
from pagelab.storage import open_cluster, scan_dead_items


def addresses(cluster, table, **options):
    return [
        address
        for items in scan_dead_items(cluster, table, **options)
        for address in zip(
            np.repeat(items.blocks, np.diff(items.starts)).tolist(), items.offsets.tolist(), strict=True
        )
    ]


def test_dead_items_are_those_that_vacuum_leaves_dead(sample):
    cluster = open_cluster(sample.path)
    for oid, expected in sample.dead_items.items():
        table = cluster.find_relation(sample.catalog[oid]["sql_name"], "postgres")
        assert addresses(cluster, table) == expected, table.name
    assert sum(map(len, sample.dead_items.values())) > 300


def test_a_prepared_transaction_keeps_later_deletions(sample):
    cluster = open_cluster(sample.path)
    [items] = scan_dead_items(cluster, cluster.find_relation("held"))
    assert (len(items.offsets), items.dead_rows) == (61, 121)


@pytest.mark.parametrize("name", ["churn_pkey", "toasted_id_seq"])
def test_only_tables_have_dead_items(sample_of, name):
    cluster = open_cluster(sample_of("4k").path)
    with pytest.raises(Refused, match="is not a heap table"):
        addresses(cluster, cluster.find_relation(name))
