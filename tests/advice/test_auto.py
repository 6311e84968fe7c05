import json
from pathlib import Path

import pytest

import pagelab as library
from pagelab.base.home import cache_directory
from pagelab.pgdata.control import read_format

OBJECTS = Path(cache_directory(), "objects")


@pytest.fixture
def relinkable_home(home):
    """Without the builds' objects, a comparison would compile both again."""
    (home / "cache").mkdir(exist_ok=True)
    (home / "cache/objects").symlink_to(OBJECTS)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--tune-for=oltp"], "Add --block-size auto"),
        (["--block-size=auto", "--tune-for=speed"], "analytics"),
        (["--block-size=auto", "--budget=soon"], "is not a time"),
        (["--block-size=auto", "--spec=stock=17"], "only one block size"),
        (["--block-size=auto"], "not an empty directory"),
    ],
)
def test_refusals_come_before_the_measurement(pagelab, scratch, options, said):
    refusal = pagelab("initdb", scratch, *options, status=2).stderr
    assert said in refusal
    assert "This takes" not in refusal


@pytest.mark.wide
@pytest.mark.parametrize(("purpose", "workloads"), [("oltp", 2), ("mixed", 4)])
def test_the_cluster_gets_the_size_that_the_measurement_chose(
    pagelab, relinkable_home, scratch, purpose, workloads
):
    (scratch / "disk/pg").mkdir(parents=True)
    options = [
        "--block-size=auto",
        f"--tune-for={purpose}",
        "--candidate=4k",
        "--budget=1s",
        "--spec=set.work_mem=9MB",
    ]
    done = pagelab("initdb", scratch / "disk/pg", *options, "--json")
    made = json.loads(done.stdout)
    run = library.read_run(made["choice"]["run"])
    assert len(run.results) == 3 * workloads
    wins = made["choice"]["reasons"][0].startswith("4k takes") and made["choice"]["is_decided"]
    assert not wins or all(each.high_percent <= 2 for each in run.results if each.variant == "4k")
    assert (
        read_format(scratch / "disk/pg").block_size
        == made["choice"]["block_size"]
        == (4096 if wins else 8192)
    )
    assert done.stderr.index(f"in {scratch / 'disk'}. This takes about") < done.stderr.index("Chose")
    assert "9MB" in (scratch / "disk/pg/postgresql.conf").read_text()
    assert [path.name for path in (scratch / "disk").iterdir()] == ["pg"]
