import json
import shlex

import pytest

import pagelab as library
from pagelab.errors import BuildFailed, Refused
from support.stand_in import COST

OPTIONS = {"workloads": "cost.sql", "metric": "cost", "rounds": 3}
FLAGS = ["--workload", "cost.sql", "--metric", "cost", "--rounds", "3", "--out", "run"]


def named(culprits):
    return [(each["commit"], round(each["change_percent"], 2)) for each in culprits]


def test_a_culprit_behind_a_broken_commit(repository, pagelab):
    broken = repository.commit("Break it", broken="")
    slow = repository.commit("Mend it, slowly", 15, broken=None)
    (repository.directory / "news").write_text("work in progress")
    before = repository.fingerprint()
    shown = json.loads(pagelab("bisect", "my repo", "HEAD~2", "main", *FLAGS, "--json").stdout)
    assert named(shown["culprits"]) == [(slow, 15)]
    assert (shown["culprits"][0]["parent"], shown["culprits"][0]["or_skipped"]) == (
        repository.first,
        [broken],
    )
    assert [each["state"] for each in shown["commits"]] == ["measured", "skipped", "measured"]
    assert [each["rounds"] for each in shown["results"]] == [3, 6]
    assert repository.fingerprint() == before
    assert shlex.split(shown["command"])[1:5] == ["bisect", str(repository.directory), repository.first, slow]
    text = library.format_run(library.read_run("run"))
    assert all(words in text for words in ("1 culprit in", "Mend it, slowly", "error: it is broken"))


@pytest.mark.parametrize(
    ("arguments", "options", "said"),
    [
        (["nowhere", "main~1", "main"], {}, "no repository"),
        ([".", "main~1", "main"], {}, "not a git repository"),
        (["my repo", "--all", "main"], {}, 'no commit "--all"'),
        (["my repo", "main", "main~1"], {}, "not an ancestor"),
        (["my repo", "main", "main"], {}, "not an ancestor"),
        (["my repo", "main~2", "main"], {}, "same files"),
        (["my repo", "main~1", "main"], {"sweep": "jit=on,off"}, "takes no sweep"),
        (["my repo", "main~1", "main"], {"base": "stock=17"}, "ready-made"),
    ],
)
def test_refused_before_building(repository, scratch, arguments, options, said):
    repository.commit("Change it", 5)
    repository.git("revert", "--no-edit", "HEAD")
    with pytest.raises(Refused, match=said):
        library.bisect(*arguments, out="run", **OPTIONS, **options)
    assert (library.list_builds(), (scratch / "run").exists()) == ([], False)


def test_an_end_that_does_not_build_is_named(repository):
    good = repository.commit("Break it", broken="")
    repository.commit("Mend it", broken=None)
    with pytest.raises(BuildFailed, match=f"at the good commit, {good[:12]}"):
        library.bisect("my repo", good, "main", **OPTIONS)


@pytest.mark.wide
def test_three_culprits_across_a_catalog_version_and_an_interruption(repository, build, scratch, pagelab):
    def interrupt(event):
        if (
            getattr(event, "done", 0) >= 2
            and event.label.startswith("confirm")
            and "Measuring" in event.label
        ):
            raise KeyboardInterrupt

    repository.commit("An older catalog", origin=build("4k,pg=15").directory)
    repository.git("tag", "good")
    small = repository.commit("Small", 4)
    repository.commit("A newer catalog", origin=build("4k").directory)
    repository.commit("Break it", broken="")
    repository.commit("Mend it", broken=None)
    large, medium = repository.commit("Large", 15), repository.commit("Medium", 8)
    with pytest.raises(KeyboardInterrupt):
        library.bisect("my repo", "good", "main", out="run", progress=interrupt, **OPTIONS)
    assert "No culprit so far" in pagelab("report", "run").stdout

    repository.commit("Later", 50)
    done = pagelab("run", scratch / "run", "--json", "--fail-on-slower", status=3, cwd="/")
    shown = json.loads(done.stdout)
    assert named(shown["culprits"]) == [(small, 4), (large, 15), (medium, 8)]
    assert [each["subject"] for each in shown["commits"] if each["state"] == "skipped"] == ["Break it"]
    assert ("Trying" in done.stderr, [text for text in shown["warnings"] if "explain" in text]) == (False, [])
    assert (
        "differs from this one in its study"
        in pagelab("bisect", "my repo", "good", "main", *FLAGS, status=2).stderr
    )
    (scratch / "cost.sql").write_text("SELECT 1 AS cost")
    assert "in its workloads" in pagelab("run", "run", status=2).stderr


@pytest.mark.wide
def test_commits_that_cannot_run_a_merge_and_a_creeping_cost_from_a_study_file(repository, scratch, pagelab):
    repository.commit("Creep", 1.5)
    repository.commit("The server does not start", **{"costs.conf": "nonsense\n"})
    repository.commit("The workload fails", **{"costs.conf": "random_page_cost = 0\n"})
    repository.commit("Creep on", 1.5)
    repository.git("checkout", "--quiet", "-b", "side")
    repository.commit("On a branch", 10)
    repository.git("checkout", "--quiet", "main")
    repository.git("merge", "--quiet", "--no-ff", "--message", "Merge it", "side")
    (scratch / "cost.sql").write_text(f"SELECT nullif(cost, 0) AS cost FROM ({COST}) setting")
    (scratch / "s.toml").write_text(
        'workloads = "cost.sql"\nmetric = "cost"\nrounds = 3\n'
        '[bisect]\nrepository = "my repo"\ngood = "main~5"\nbad = "main"'
    )
    shown = json.loads(pagelab("run", "s.toml", "--json").stdout)
    assert named(shown["culprits"]) == [(repository.git("rev-parse", "main"), 10)]
    unstarted, failed = (each["reason"] for each in shown["commits"] if each["state"] == "skipped")
    assert ("initdb failed" in unstarted, "must be a number" in failed, shown["failures"]) == (True, True, [])
    assert all(
        words in " ".join(shown["warnings"]) for words in ("is a merge", "each stay within the margin")
    )
