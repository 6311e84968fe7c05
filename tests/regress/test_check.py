import json
from collections import Counter
from pathlib import Path

import pytest

import pagelab as library
from pagelab.base.home import cache_directory
from pagelab.regress.baseline import BaselineEntry, read_baseline, renew_baseline
from support import REPOSITORY, copy_build

WRONG_ANSWER = f"4k,patch={Path(__file__).with_name('wrong-answer.patch')}"
ROUNDED = "8k,set.extra_float_digits=-3"


def checked(pagelab, *arguments, status=0):
    return json.loads(pagelab("builds", "check", *arguments, "--json", status=status).stdout)


def only(*tests):
    return [f"--only={test}" for test in tests]


def test_each_rule_explains_real_differences_at_4k(pagelab, build):
    tests = only("insert", "create_type", "copy2", "tablesample", "select_distinct_on", "strings")
    found = checked(pagelab, build("4k").name, *tests)
    assert {each["rule"] for each in found["differences"]} == {
        "plan",
        "order",
        "limit",
        "after-limit",
        "pages",
    }
    assert (found["is_sound"], found["block_size"], found["suites"][0]["tests"]) == (True, 4096, 7)
    assert Path(found["directory"], "regress/results/insert.out").exists()


def test_a_baseline_accepts_exactly_what_was_seen(build, scratch):
    def check(spec=ROUNDED, test="float4", **options):
        return library.check_build(spec, only=[test], baseline=baseline, **options)

    build("8k")
    baseline = scratch / "accepted.json"
    assert {each.rule for each in check(accept=True).differences} == {"accepted"}
    stored = json.loads(baseline.read_text())
    first = stored["accepted"][0]
    first["note"] = "rounding"
    stored["accepted"][-1]["diff"].append("+another answer")
    stored["accepted"].append(first | {"block_size": 4096})
    baseline.write_text(json.dumps(stored).replace("\n", "\r\n"), encoding="utf-8-sig")
    again = check()
    assert not again.is_sound
    assert Counter(each.rule for each in again.differences)["unexplained"] == 1
    seen = [BaselineEntry.of(each, 8192) for each in again.differences]
    renew_baseline(baseline, read_baseline(baseline, may_be_new=False), seen, 8192, {("regress", "float4")})
    assert "another answer" not in baseline.read_text()
    assert [each["block_size"] for each in json.loads(baseline.read_text())["accepted"] if each["note"]] == [
        4096,
        8192,
    ]


def test_a_hang_fails_and_cannot_be_accepted(pagelab, build, scratch):
    build("8k")
    done = pagelab(
        "builds", "check", "8k", "--timeout=1ms", "--accept", "--baseline", scratch / "b", status=1
    )
    assert "no test of regress ended" in done.stdout
    assert not (scratch / "b").exists()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "cannot read baseline"),
        ("{", "not valid JSON"),
        ("[]", "is not a baseline"),
        ('{"format_version": 2}', "format_version 2"),
        ('{"format_version": 1, "accepted": [{"tset": "a"}]}', "entry 1"),
    ],
)
def test_a_bad_baseline_is_refused_and_left_alone(scratch, content, said):
    if content:
        (scratch / "b").write_text(content)
    with pytest.raises(library.Refused, match=said):
        library.check_build("8k", baseline=scratch / "b", accept=bool(content))
    assert not content or (scratch / "b").read_text() == content


def test_a_misspelt_test_is_refused(build):
    build("8k")
    with pytest.raises(library.Refused, match='Did you mean "float4"'):
        library.check_build("8k", only=["flaot4"])


@pytest.mark.wide
@pytest.mark.parametrize("size", ["4k", "8k", "32k"])
def test_the_whole_suite(pagelab, size):
    found = checked(pagelab, size)
    assert found["suites"][0]["tests"] > 200
    assert (found["differences"] == []) == (size == "8k")


@pytest.mark.wide
def test_isolation_and_contrib(pagelab):
    found = checked(
        pagelab,
        "4k",
        "--isolation",
        "--contrib",
        *only("deadlock-simple", "pg_logicalinspect", "pageinspect", "dblink"),
    )
    names = ["isolation", "contrib/dblink", "contrib/pageinspect", "contrib/pg_logicalinspect-isolation"]
    assert {suite["name"] for suite in found["suites"] if suite["tests"]} >= set(names)


@pytest.mark.wide
def test_a_wrong_answer_is_found_among_the_differences_of_4k(pagelab):
    found = checked(pagelab, WRONG_ANSWER, status=1)
    [wrong] = [each for each in found["differences"] if each["rule"] == "unexplained"]
    assert "gcd" in wrong["statement"]
    assert len(found["differences"]) > 100
    assert "gcd(a, b)" in pagelab("builds", "check", WRONG_ANSWER, *only("int4"), status=1).stdout


@pytest.mark.wide
def test_a_crash_is_reported_with_its_statement(pagelab, scratch):
    crashing = f"{WRONG_ANSWER},set.work_mem=4242kB"
    found = checked(
        pagelab, crashing, *only("int4"), "--timeout=30s", "--accept", "--baseline", scratch / "b", status=1
    )
    [crash] = found["suites"][0]["crashes"]
    assert "signal 6" in crash
    assert "gcd(a, b)" in crash
    assert not (scratch / "b").exists()


def test_the_first_version_of_a_baseline_opens():
    [entry] = read_baseline(REPOSITORY / "tests/formats/v1/baseline.json", may_be_new=False)
    assert entry.identity == (4096, "regress", "float4", "SELECT 1.5::float4;", ("- 1.5", "+   2"))


@pytest.mark.wide
def test_a_home_whose_path_has_a_space(pagelab, build, scratch):
    home = scratch / "my home"
    name = copy_build(build("4k"), home).name
    (home / "cache").mkdir()
    (home / "cache/sources").symlink_to(Path(cache_directory(), "sources"))
    places = {"PAGELAB_HOME": str(home), "PAGELAB_CACHE": ""}
    done = pagelab("builds", "check", name, "--contrib", *only("int4", "citext"), env=places)
    assert "0 of 5 tests differ" in done.stdout
