import os

import pytest

from pagelab.errors import Refused
from pagelab.storage import open_cluster
from support.histories import ODD_NAMES


@pytest.fixture(scope="module")
def cluster(sample_of):
    return open_cluster(sample_of("4k").path)


def test_relations_are_the_servers(sample):
    cluster = open_cluster(sample.path)
    relations = {one.oid: one for one in cluster.relations(cluster.find_database("postgres"))}
    assert relations.keys() == sample.catalog.keys()
    for oid, expected in sample.catalog.items():
        one = relations[oid]
        assert (one.schema, one.name) == (expected["nspname"], expected["relname"])
        assert (one.path and os.path.relpath(one.path, sample.path)) == expected["path"]
        assert one.access_method == expected["amname"]
        assert one.persistence[0] == expected["relpersistence"]
        assert (one.database is None) == expected["relisshared"]
        assert ["=".join(option) for option in one.options] == (expected["reloptions"] or [])
        if one.kind != "toast table":
            assert one.table_oid == expected["indrelid"]


def test_a_latin1_database_in_a_tablespace(sample):
    cluster = open_cluster(sample.path)
    assert [one.name for one in cluster.databases] == ["läti n", "postgres", "template0", "template1"]
    table = cluster.find_relation("größe")
    assert (table.database.encoding, table.tablespace) == ("LATIN1", "outer_space")


def test_indexes_of_a_table(cluster):
    names = [index.name for index in cluster.indexes(cluster.find_relation("churn"))]
    assert names == ["churn_cold_idx", "churn_pkey"]
    assert len(cluster.indexes(cluster.find_relation("pg_database"))) == 2


def test_every_printed_name_finds_its_relation(cluster):
    tables = [one for one in cluster.relations(cluster.find_database("postgres")) if one.schema == "public"]
    assert set(ODD_NAMES) <= {one.name for one in tables}
    for one in tables:
        assert not one.path or cluster.find_relation(one.qualified_name) == one


@pytest.mark.parametrize(
    ("typed", "schema", "name"),
    [
        ("Mixed", "public", "Mixed"),
        ('"Mixed"', "public", "Mixed"),
        ("MIXED", "public", "mixed"),
        ("a.b", "a", "b"),
        ('"a.b"', "public", "a.b"),
        ('say "hi"', "public", 'say "hi"'),
        ("columns", "public", "columns"),
        ("PUBLIC.Twin", "public", "twin"),
    ],
)
def test_names_as_people_type_them(cluster, typed, schema, name):
    found = cluster.find_relation(typed)
    assert (found.schema, found.name) == (schema, name)


@pytest.mark.parametrize(
    ("name", "database", "words"),
    [
        ("chrun", None, 'Did you mean "churn"'),
        ("churn", "postgress", 'Did you mean "postgres"'),
        ("churn", "template1", 'no relation "churn" in database "template1"'),
        ("twin", None, "a.twin, public.twin"),
        ("pg_class", None, "--database"),
        ("parted", None, "partitions"),
        ("plain_view", None, "is a view"),
        ("", None, "no relation"),
    ],
)
def test_names_that_mean_no_one_relation(cluster, name, database, words):
    with pytest.raises(Refused, match=words):
        cluster.find_relation(name, database)
