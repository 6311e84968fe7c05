import csv
import json
import shlex
import signal
import subprocess

import pytest

import pagelab as library
from pagelab.errors import BuildFailed, Refused, ServerFailed
from support import PAGELAB, wait_until

OPTIONS = {"workloads": "cost.sql", "metric": "cost", "rounds": 3, "out": "run"}
FLAGS = ["--workload", "cost.sql", "--metric", "cost", "--rounds", "3", "--out", "run"]


def named(history):
    return [(each.commit, round(each.change_percent, 2)) for each in history.steps]


def states(history):
    return "".join(each.state[0] for each in history.commits[1:])


def leftovers(home):
    """Return the number of builds, and of loaded clusters in the cache."""
    return len(library.list_builds()), len(list(home.glob("cache/data/*/contents.json")))


def test_a_history_takes_up_new_commits_and_survives_a_rewrite(repository, empty_home, pagelab):
    broken = repository.commit("Break it", broken="")
    slow = repository.commit("Mend it, slowly", 15, broken=None)
    before = repository.fingerprint()
    done = pagelab("history", "my repo", "main~2..main", *FLAGS, "--json", "--fail-on-slower", status=3)
    [step] = json.loads(done.stdout)["steps"]
    assert (step["commit"], step["suspects"]) == (slow, [broken, slow])
    assert step["change_percent"] == pytest.approx(15)
    assert (repository.fingerprint(), leftovers(empty_home)) == (before, (1, 2))

    repository.git("commit", "--quiet", "--amend", "--message", "Mend it in other words")
    reworded, fast = repository.git("rev-parse", "HEAD"), repository.commit("Speed it up", -10)
    done = pagelab("run", "run")
    assert ("was rewritten" in done.stderr, done.stderr.count("cost (cost):")) == (True, 1)
    history = library.read_history("run")
    assert (named(history), history.reference) == ([(reworded, 15), (fast, -10)], repository.first)
    assert pagelab("report", "run").stdout == done.stdout
    assert all(
        words in done.stdout for words in ("2 steps and no drift", "error: it is broken", "(1 skipped)")
    )
    assert shlex.split(history.command)[1:4] == [
        "history",
        str(repository.directory),
        f"{repository.first[:12]}..main",
    ]
    assert leftovers(empty_home) == (1, 2)

    with pytest.raises(Refused, match=r"differs from this one in its options \(set\)"):
        library.history("my repo", "main~2..main", set={"jit": "off"}, **OPTIONS)
    with pytest.raises(Refused, match="has the reference"):
        library.history("my repo", "main~1..main", **OPTIONS)
    (repository.directory.parent / "cost.sql").write_text("SELECT 1 AS cost")
    with pytest.raises(Refused, match="in its workloads"):
        library.update_history("run")


@pytest.mark.parametrize(
    ("arguments", "options", "said"),
    [
        (["nowhere", "main~1..main"], {}, "no repository"),
        (["my repo", "main~1...main"], {}, "not a range"),
        (["my repo", "main~1..--all"], {}, 'no commit "--all"'),
        (["my repo", "main..main~1"], {}, "not an ancestor"),
        (["my repo", "main.."], {}, "no commit in the range"),
        (["my repo", "main"], {"every": 0}, "above zero"),
        (["my repo", "main"], {"sweep": "jit=on,off"}, "takes no sweep"),
        (["my repo", "main"], {"out": "my repo"}, "neither a history nor empty"),
    ],
)
def test_refused_before_building(repository, scratch, arguments, options, said):
    repository.commit("Change it", 5)
    with pytest.raises(Refused, match=said):
        library.history(*arguments, **OPTIONS | options)
    assert (library.list_builds(), (scratch / "run").exists()) == ([], False)


@pytest.mark.wide
def test_a_reference_that_fails_stops_the_history_and_blames_no_commit(repository, scratch):
    repository.commit("Break it", broken="")
    repository.commit("Mend it", broken=None)
    with pytest.raises(BuildFailed, match="at the reference"):
        library.history("my repo", "main~1..main", **OPTIONS)
    (scratch / "cost.sql").write_text("SELECT cost FROM nowhere")
    with pytest.raises(ServerFailed, match=r"at the reference.*nowhere"):
        library.history("my repo", "main", **OPTIONS)
    assert states(library.read_history("run")) == "su"
    (scratch / "cost.sql").write_text("SELECT 1 AS cost")
    assert states(library.history("my repo", "main", **OPTIONS)) == "sm"


@pytest.mark.wide
def test_every_nth_commit_gives_ranges_that_are_then_narrowed_and_drift(repository, empty_home):
    hashes = [
        repository.commit(f"Commit {number}", percent, **files)
        for number, (percent, files) in enumerate(
            [(0, {}), (10, {}), (0, {}), (0, {"broken": ""}), (0, {"broken": None}), *[(0.4, {})] * 7], 1
        )
    ]
    users_own = library.ensure_build(f"source={repository.directory}@{hashes[-1]}")
    history = library.history("my repo", "main", every=4, narrow=False, **OPTIONS)
    assert (states(history), [each.suspects for each in history.steps]) == (
        "uumsuuumuuum",
        [tuple(hashes[:3])],
    )
    history = library.history("my repo", "main", out="run", narrow=True)
    assert (states(history), named(history)) == ("mmmsuuumuuum", [(hashes[1], 10)])
    [drift] = history.drifts
    assert (drift.since, drift.until, drift.change_percent) == (
        hashes[2],
        hashes[-1],
        pytest.approx(2.83, abs=0.01),
    )
    assert users_own in library.list_builds()
    assert len(library.list_builds()) == 2


@pytest.mark.wide
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_history_resumes_and_leaves_no_build(repository, scratch, pagelab, ending):
    first, second = repository.commit("One", 5), repository.commit("Two", 5)
    command = [PAGELAB, "history", "my repo", "main~2..", *FLAGS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        wait_until((scratch / "run/commits" / second[:12]).exists, 120)
        with pytest.raises(Refused, match="another pagelab"):
            library.update_history("run")
        process.send_signal(ending)
        assert ("To resume" in process.communicate()[1]) == (ending == signal.SIGINT)
    assert "1 step and no drift so far" in pagelab("report", "run").stdout
    rows = list(
        csv.DictReader(
            pagelab("history", "my repo", "main~2..", "--out=run", "--format=csv").stdout.splitlines()
        )
    )
    assert [(row["commit"], round(float(row["step_percent"]))) for row in rows[1:]] == [
        (first, 5),
        (second, 5),
    ]
    assert len(library.list_builds()) == 1
