"""The check of the sides' rows passes what differs by chance, and refuses a side that skips work."""

from pagelab.lab.load.answers import Answer, compare_answers

EVENTS = """CREATE TABLE ev (id int, pad text, r int);
    INSERT INTO ev SELECT g, repeat('x', g * 37 % 300), 0 FROM generate_series(1, 3000) g;
    CREATE TABLE unordered AS SELECT id, (random() * 100)::int AS amount FROM ev;
    CREATE TABLE ordered AS SELECT id, (random() * 100)::int AS amount FROM ev ORDER BY id;"""
ITEMS = """CREATE TABLE items (id int PRIMARY KEY, at timestamptz);
    INSERT INTO items SELECT generate_series(1, 2000);
    CREATE TABLE stamps AS SELECT now() AS at;
    CREATE FUNCTION w() RETURNS bool LANGUAGE sql STABLE AS $$ SELECT current_setting('app.work')::bool $$;
    CREATE FUNCTION touch(i int) RETURNS void LANGUAGE sql
        AS $$ UPDATE items SET at = now() WHERE id = i AND w() $$;"""


def causes_of(run):
    return {failure.workload: failure.cause for failure in run.failures}


def test_rows_in_another_order_are_passed_or_named_as_the_cause(compare, bindir):
    files = {
        "update.sql": "UPDATE ev SET r = random() * 100",
        "sample.sql": "SELECT id FROM ev ORDER BY random() LIMIT 10",
        "script.pgbench": "\\set k random(0, 9)\nUPDATE ev SET r = random() * 100 WHERE id % 10 = :k",
        "ordered.sql": "SELECT sum(id * amount) FROM ordered",
        "unordered.sql": "SELECT sum(id * amount) FROM unordered",
        "joined.sql": "SELECT string_agg(id::text, ',') FROM ev",
    }
    workloads = [name.replace(".pgbench", ".pgbench:clients=1,transactions=5") for name in files]
    sides = [f"bindir={bindir(size)}" for size in ("8k", "4k")]
    run = compare(*sides, files=files | {"setup.psql": EVENTS}, setup="setup.psql", workloads=workloads)
    assert [result.workload for result in run.results] == ["update", "sample", "script", "ordered"]
    assert 'column "r" of table public.ev' in " ".join(run.results[0].warnings)
    assert causes_of(run).keys() == {"unordered", "joined"}
    assert all("add ORDER BY" in cause for cause in causes_of(run).values())


def test_skipped_work_is_found_behind_values_that_vary(compare, installed):
    cases = {
        "nulls.sql": (
            "SELECT touch(g) FROM generate_series(1, 200) g",
            'table public.items has 2,000 nulls in column "at" instead of 1,800',
        ),
        "written.pgbench": (
            "DO $$ BEGIN UPDATE stamps SET at = now() WHERE w(); END $$",
            "table public.stamps has 0 rows written instead of 5",
        ),
        "index.sql": (
            "DO $$ BEGIN IF w() THEN CREATE INDEX ON items (id); END IF; END $$",
            "the list of created and dropped relations has 0 rows instead of 1",
        ),
        "client.pgbench": (
            "\\if :client_id = 0\nSELECT 1;\n\\else\nSELECT count(*) FROM items WHERE w();\n\\endif",
            'query of (count) in client 1 has other values in column "count"',
        ),
        "count.sql": (
            "SELECT gen_random_uuid() FROM items WHERE w() "
            "AND get_byte(uuid_send(gen_random_uuid()), 0) < 128",
            "count.sql:1 has 0 rows instead of ",
        ),
    }
    files = {name: text for name, (text, _) in cases.items()}
    workloads = [name.replace(".pgbench", ".pgbench:clients=2,transactions=5") for name in files]
    sides = [f"{installed},set.app.work={work}" for work in ("on", "off")]
    run = compare(*sides, files=files | {"setup.psql": ITEMS}, setup="setup.psql", workloads=workloads)
    assert run.results == ()
    for name, (_, said) in cases.items():
        assert said in causes_of(run)[name.partition(".")[0]]


def test_a_count_that_varies_is_refused_only_far_outside_the_range():
    def returning(rows):
        answer = Answer(row_count=rows)
        answer.end_statement(b"SELECT %d" % rows)
        return {"q": answer}

    baseline = [returning(rows) for rows in (950, 1000)]
    passed = [rows for rows in range(2000) if not compare_answers(baseline, returning(rows)).difference]
    assert passed == list(range(850, 1101))
