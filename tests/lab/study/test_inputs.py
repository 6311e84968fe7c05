import pytest

import pagelab as library
from pagelab.errors import Refused
from pagelab.lab.data.setup.file import open_setup_file
from pagelab.lab.study.model import make_study, read_study
from pagelab.lab.study.workload_files import resolve_workloads
from pagelab.text.sql_scripts import is_pgbench_script, split_statements


@pytest.mark.parametrize(
    ("text", "statements"),
    [
        ("select\xa0'a\xa0b'", ["select 'a\xa0b'"]),
        ("select 1;;\n-- done; really\n select 2", ["select 1", "select 2"]),
        ("/* a /* ; */ b' */ select ';''', \"a;\"; ", ["select ';''', \"a;\""]),
        (r"select E'\';', '\'; select a$b$ from t", [r"select E'\';', '\'", "select a$b$ from t"]),
        (
            "do $x$ begin perform $$;$$; end $x$; select $1",
            ["do $x$ begin perform $$;$$; end $x$", "select $1"],
        ),
        (
            "begin; select case when true then 1 end; end",
            ["begin", "select case when true then 1 end", "end"],
        ),
        ("create rule r as on insert to t do (select 1; select 2); end", None),
        ("create function f() returns int begin atomic select case 1 when 1 then 2 end; end; end", None),
        ("\\timing on\n\\set ON_ERROR_STOP 1\nselect 1 \\g\n", ["select 1"]),
    ],
)
def test_statements_are_split_where_the_server_would(text, statements):
    assert split_statements(text, "x") == (statements or [text.removesuffix("; end"), "end"])


@pytest.mark.parametrize(
    ("text", "said"),
    [("select 1;\nselect 'a", "unclosed ' in line 2"), ("/* x", "unclosed /"), ("\n\\i other.sql", "line 2")],
)
def test_broken_sql_names_its_line(text, said):
    with pytest.raises(Refused, match=said):
        split_statements(text, "x")


def test_pgbench_scripts_are_told_from_sql():
    assert is_pgbench_script("\\set id random(1, 9)\nselect :id", "x")
    assert is_pgbench_script("select :client_id", "x")
    assert not is_pgbench_script("\\set ON_ERROR_STOP on\nselect '\n\\set a 1', x::scale, a[1:n]", "x")


def workloads(*names, **options):
    return resolve_workloads(make_study({"variants": ["8k", "4k"], "workloads": names, **options}))


def test_cases_parameters_and_scale():
    assert [each.label for each in workloads("sort", "sort:spilling")] == [
        "sort:in-memory",
        "sort:spilling",
        "sort #2:spilling",
    ]
    [spilling] = workloads("sort:spilling,width=72", scale=2)
    assert (spilling.label, spilling.settings["work_mem"]) == ("sort:spilling,width=72", "1MB")
    assert "72 -" in spilling.dataset.setup[1]
    assert "100000)" in spilling.dataset.setup[1]
    assert workloads("pgbench-read:uncached", scale=7)[0].dataset.scale == 7


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("seqscan", {}, 'Did you mean "seq-scan"'),
        ("sort:big", {}, "in-memory, spilling"),
        ("sort:widht=9", {}, 'Did you mean "width"'),
        ("sort:width=1;drop", {}, "must be a number"),
        ("missing.sql", {}, "cannot read"),
        ("sort", {"setup": "x.sql"}, "applies to none"),
        ("sort", {"rounds": 1}, "rounds"),
        ("sort", {"rounds": 5, "budget": "1min"}, "one of them"),
        ("sort", {"budget": "soon"}, "not a time"),
    ],
)
def test_bad_requests(name, options, said):
    with pytest.raises(Refused, match=said):
        workloads(name, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_study_file_as_editors_save_it(scratch, encoding):
    text = 'variants = ["8k", 4]\r\nworkloads = "é.sql"\r\nignore-rows = true\r\n[set]\r\na.b = true\r\nc = 1'
    (scratch / "s.toml").write_bytes(text.encode(encoding))
    study = read_study(scratch / "s.toml")
    assert (study.variants, study.workloads, study.ignore_rows) == (("8k", "4"), ("é.sql",), True)
    assert (study.set, study.directory) == ({"a.b": "on", "c": "1"}, str(scratch))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b'variants = ["8k", "4k"]\nworkload = "sort"', 'Did you mean "workloads"'),
        (b"variants = [8k]", "line 1"),
        (b'variants = ["8k"]', "2 to 26"),
        (b"", '"variants" is missing'),
        (b'[bisect]\nrepository = "."\ngod = "a"', 'Did you mean "good"'),
        (b'variants = ["8k", "4k"]\nsweep.a.b.c = 1', '"sweep.a.b" is'),
        (b"format_version = 2", "Upgrade"),
        (b'format_version = "1"', "bare number"),
        ("rounds\N{NO-BREAK SPACE}= 3".encode(), "no-break space"),
        ("base = \N{LEFT DOUBLE QUOTATION MARK}4k".encode(), "left double quotation mark"),
        (b"\n# caf\xe9", "Line 2 has the byte 0xe9"),
    ],
)
def test_bad_study_files(scratch, content, said):
    (scratch / "s.toml").write_bytes(content)
    with pytest.raises(Refused, match=said):
        read_study(scratch / "s.toml")


@pytest.mark.parametrize(
    ("text", "is_cacheable"),
    [
        ("COPY t (a) FROM stdin;\nCOPY u FROM '/x';\n\\.\nSELECT 1;", True),
        ("COPY t FROM stdin;\n1\n\\.\nCOPY t (a)\n  FROM '/x';", False),
        ("INSERT INTO t SELECT pg_read_binary_file('/x')", False),
        ("\\ir more.sql", False),
        ("\\copy t from data.csv", False),
    ],
)
def test_a_setup_that_reads_other_files_is_not_cached(scratch, text, is_cacheable):
    (scratch / "setup").write_text(text)
    assert open_setup_file(scratch / "setup", scratch).is_self_contained == is_cacheable


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"variants": ["8k"] * 27}, "2 to 26 variants"),
        ({"sweep": ["a.b=" + ",".join(map(str, range(65)))]}, "at most 64"),
        ({"sweep": ["work_mem=1..65536", "a.b=1..65536"]}, "at most 256"),
        ({"sweep": ["work_mem=1..32768", "a.b=1..32768"], "workloads": "all"}, "at most 1,024"),
        ({"workloads": "dump.sql"}, "larger than 4MB"),
        ({"workloads": "endless.sql"}, "larger than 4MB"),
    ],
)
def test_past_a_limit_nothing_is_built(empty_home, scratch, monkeypatch, options, said):
    monkeypatch.chdir(scratch)
    (scratch / "dump.sql").write_bytes(b" " * (4 << 20) + b"x")
    (scratch / "endless.sql").symlink_to("/dev/zero")
    options = dict(options)
    with pytest.raises(Refused, match=said):
        library.compare(*options.pop("variants", ["8k", "4k"]), **options)
    assert not (empty_home / "builds").exists()


def test_a_file_at_the_limit_is_read(scratch):
    (scratch / "long.sql").write_bytes(b"SELECT 1".rjust(4 << 20))
    assert workloads(str(scratch / "long.sql"))[0].run == ("SELECT 1",)
