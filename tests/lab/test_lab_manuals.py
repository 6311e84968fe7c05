import re

import pagelab as library
from pagelab.lab.study.model import read_study
from pagelab.lab.study.workload_files import built_in_workloads, resolve_workloads
from support.manual import examples, page


def example(name, language):
    return examples(page(name), language)[0]


def test_the_python_example_runs_and_every_public_name_is_described(lab, capsys):
    exec(example("python", "python"), {})
    assert "| seq-scan |" in capsys.readouterr().out
    assert all(f"`{getattr(library, name).__name__}" in page("python") for name in library.__all__)


def test_the_study_and_workload_examples_are_accepted(lab, compare):
    (lab / "study.toml").write_text(example("compare", "toml"))
    assert len(resolve_workloads(read_study("study.toml"))) == 2
    run = compare(files={"mine.toml": example("workloads", "toml")}, workloads=["mine.toml:tight"], scale=0.5)
    assert run.results[0].on_variant.counters["sort_runs"] > 1


def test_every_workload_and_parameter_is_described():
    for name, file in built_in_workloads().items():
        [row] = [line for line in page("workloads").splitlines() if re.match(rf"\|[^|]*`{name}`", line)]
        assert all(f"`{word}`" in row for word in {*file.cases, *file.parameters} - {"scale", "persistence"})
