import json

import pytest

import pagelab as library
from pagelab.build.sources.patches import read_patches
from pagelab.build.spec import parse_spec
from pagelab.errors import Refused
from pagelab.lab.study.patch_series import unroll

OPTIONS = {"workloads": "cost.sql", "metric": "cost", "budget": "1ms"}


def changes(results):
    return [(each["baseline"], each["variant"], round(each["change_percent"], 2)) for each in results]


def test_each_patch_against_the_one_before_and_the_base(repository, pagelab):
    repository.commit("Make it quicker", -20)
    repository.commit("Größe <b>|", 10)
    repository.git("format-patch", "--cover-letter", "--output-directory=../v1", repository.first)
    spec = f"source={repository.directory}@{repository.first},name=base"
    options = ["--workload", "cost.sql", "--metric", "cost", "--budget", "1ms", "--out", "run"]
    shown = json.loads(pagelab("series", spec, "v1", *options, "--json", "--fail-on-slower", status=3).stdout)
    first, second = "0001-Make-it-quicker.patch", "0002-Gr-e-b.patch"
    assert changes(shown["results"]) == [("base", first, -20), (first, second, 10), ("base", second, -12)]
    assert [step["title"] for step in shown["series"]] == ["Make it quicker", "Größe <b>|"]
    assert shown["command"].startswith("pagelab series 'source=")
    markdown = library.format_run(library.read_run("run"), "markdown")
    assert r"| patch 2 | Größe \<b\>\| | slower: cost (cost) +10.0% |" in markdown


def test_every_form_of_a_series_gives_the_same_steps(repository, scratch):
    commits = [repository.commit(subject, 1) for subject in ("One", "Two with a long subject " * 5 + "end")]
    repository.git("format-patch", "--output-directory=../v1", repository.first)
    mbox = repository.git("format-patch", "--stdout", repository.first)
    (scratch / "all.mbox").write_bytes(mbox.replace("\n", "\r\n").encode("utf-8-sig"))
    repository.git("checkout", "--quiet", "-b", "upstream", repository.first)
    repository.commit("Upstream moves on")

    titles = ["One", "Two with a long subject " * 5 + "end"]
    for items in (["v1"], sorted(map(str, scratch.glob("v1/*"))), [f"../{scratch.name}/all.mbox"]):
        _, steps = unroll(tuple(items), parse_spec("8k"))
        assert [step.title for step in steps] == titles
        assert [read_patches(path)[0].subject for path in steps[-1].spec.patches] == titles
    for item, spec in (("my repo@upstream..main", "4k"), ("..main", "4k,source=my repo")):
        base, steps = unroll((item,), parse_spec(spec))
        sources = [each.source.rpartition("@")[2] for each in (base, *(step.spec for step in steps))]
        assert (sources, steps[0].spec.block_size) == ([repository.first, *commits], 4096)


@pytest.mark.parametrize(
    ("spec", "patches", "said"),
    [
        ("8k", [], "no patch"),
        ("8k", ["../none.patch"], 'no patch "../none.patch"'),
        ("stock=17", ["bad.patch"], "ready-made"),
        ("source=my repo", ["bad.patch"], '"bad.patch" does not apply'),
        ("8k", ["bad.patch"] * 26, "room for 25"),
        ("8k", ["my repo@main..main"], "holds no commit"),
        ("8k", ["my repo@main..nothing"], 'no commit "nothing"'),
        ("8k", ["my repo@main..main", "bad.patch"], "must be given alone"),
    ],
)
def test_refused_before_building(repository, scratch, spec, patches, said):
    (scratch / "bad.patch").write_text("--- a/news\n+++ b/news\n@@ -1 +1 @@\n-a\n+b\n")
    with pytest.raises(Refused, match=said):
        library.series(spec, *patches, out="run", **OPTIONS)
    assert (library.list_builds(), (scratch / "run").exists()) == ([], False)


@pytest.mark.wide
def test_a_range_beside_a_variant_resumes_after_its_branch_has_moved(repository, scratch, pagelab):
    def interrupt(event):
        if getattr(event, "done", 0) >= 1 and event.label.startswith("Measuring"):
            raise KeyboardInterrupt

    one, two = (repository.commit(f"By {percent}", percent)[:12] for percent in (5, 0))
    repository.git("tag", "FIRST", repository.first)
    (scratch / "s.toml").write_text(
        'variants = ["name=base", "source=my repo@FIRST,set.random_page_cost=50,name=half"]\n'
        'series = "my repo@main~2..main"\nworkloads = "cost.sql"\nmetric = "cost"\nrounds = 3'
    )
    with pytest.raises(KeyboardInterrupt):
        library.run_study("s.toml", out="run", progress=interrupt)
    repository.commit("Later", 30)
    shown = json.loads(pagelab("run", "run", "--json").stdout)
    assert changes(shown["results"]) == [
        ("base", "half", -50),
        ("base", one, 5),
        (one, two, 0),
        ("base", two, 5),
    ]
    assert "none beyond the margin" in pagelab("report", "run").stdout
