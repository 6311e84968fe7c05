"""The 8k clusters that the conversion benchmark converts. Each is made once, by a real server."""

from harness import bindir
from sample_tables import SETTINGS

from pagelab.base.accounts import server_account
from pagelab.base.files import remove_tree
from pagelab.base.processes import run_program
from pagelab.lab.study.tpch import load_tables
from pagelab.server.private_server import Server, create_private_cluster

SMALL_TABLES = 10_000
TABLES_WITH_MOVED_VALUES = 6_000
LOADING = SETTINGS | {"maintenance_work_mem": "1GB", "max_wal_size": "16GB"}

LINEITEM_INDEXES = [
    "create unique index on lineitem (l_orderkey, l_linenumber)",
    "create index on lineitem (l_partkey, l_suppkey)",
    "create index on lineitem (l_shipdate)",
    "create index on lineitem (l_extendedprice)",
    'create index on lineitem (l_comment collate "en-x-icu")',
]

# Words are drawn from a vocabulary of 50,000, a few of them very often, as in real text.
APPLICATION = """
create extension pg_trgm;
select setseed(0.5);
create function words(count int) returns text language sql volatile as $$
    select string_agg(
        translate((floor(power(50000, random()))::bigint * 7919)::text, '0123456789', 'etaoinsrhl'), ' ')
    from generate_series(1, count)
$$;

create table events (id bigint, tenant int, created timestamptz, payload jsonb);
insert into events
select g, g % 500, timestamptz '2020-01-01' + g * interval '20 s', jsonb_build_object(
    'kind', 'kind' || g % 23, 'account', (random() * 200000)::int,
    'amount', round((random() * 500)::numeric, 2),
    'tags', jsonb_build_array('tag' || (random() * 50)::int, 'tag' || (random() * 5000)::int),
    'client', jsonb_build_object('system', 'system' || g % 7, 'version', g % 40))
from generate_series(1, 1000000) g;
alter table events add primary key (id);
create index on events (tenant, created);
create index on events using gin (payload);

create table articles (id bigint, author int, title text, summary text, search tsvector, attachment text);
insert into articles
select g, g % 9000, title, summary, to_tsvector('simple', summary), case when g % 20 = 0 then
    (select string_agg(md5(g || '.' || part), '') from generate_series(1, 240) part) end
from (select g, words(6 + g % 3) title, words(25 + g % 10) summary from generate_series(1, 250000) g) made;
alter table articles add primary key (id);
create index on articles (author);
create index on articles using gin (title gin_trgm_ops);
create index on articles using gin (search);

create table sessions (token text, account int, expires timestamptz);
insert into sessions
select md5(g::text), g % 200000, timestamptz '2020-01-01' + g * interval '1 s'
from generate_series(1, 1500000) g;
create index on sessions using hash (token);
create index on sessions (account);

analyze;
delete from events where hashint8(id) % 20 = 0;
delete from articles where hashint8(id) % 20 = 0;
delete from sessions where hashtext(token) % 20 = 0;
"""


def _made_once(path, fill, spec="8k"):
    if not path.exists():
        unfinished = path.with_suffix(".unfinished")
        remove_tree(unfinished)
        create_private_cluster(bindir(spec), unfinished, ["--data-checksums"])
        with Server(bindir(spec), unfinished, LOADING) as server, server.connect() as connection:
            fill(connection)
        # Old WAL would slow only `cp`.
        run_program([bindir(spec) / "pg_resetwal", unfinished], server_account())
        unfinished.rename(path)
    return path


def lineitem(place, scale):
    def fill(connection):
        load_tables(connection, scale, ["lineitem"])
        for statement in [
            *LINEITEM_INDEXES,
            "analyze",
            "delete from lineitem where hashint8(l_orderkey * 8 + l_linenumber) % 10 = 0",
        ]:
            connection.execute(statement)

    return _made_once(place / f"lineitem-{scale}", fill)


def application(place, major=""):
    return _made_once(
        place / f"application{major}", lambda connection: connection.execute(APPLICATION), f"8k{major}"
    )


def empty(place):
    return _made_once(place / "empty", lambda connection: None)


def small_tables(place):
    def fill(connection):
        for number in range(SMALL_TABLES):
            connection.execute(
                f"create table t{number} (id int primary key, note text);"
                f"insert into t{number} select g, md5(g::text) from generate_series(1, 20) g"
            )

    return _made_once(place / "small-tables", fill)


def moved_values(place):
    def fill(connection):
        for number in range(TABLES_WITH_MOVED_VALUES):
            connection.execute(
                f"create table t{number} (t text) with (toast_tuple_target = 8160);"
                f"insert into t{number} values (repeat('a', 5000))"
            )

    return _made_once(place / "moved-values", fill)
