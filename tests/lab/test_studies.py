import contextlib
import re

import pytest

import pagelab as library
from pagelab.build.builder import check_buildable
from pagelab.lab.study.model import read_study
from pagelab.lab.study.sweeps import Sweep
from pagelab.lab.study.variants import parse_variants, with_series
from support import REPOSITORY
from support.manual import examples, section

STUDIES = REPOSITORY / "studies"


def variants_of(study):
    with contextlib.chdir(study.directory):
        return with_series(parse_variants(study, None), study)[0]


@pytest.mark.parametrize(
    ("name", "variants", "workloads"),
    [
        ("block-size/study", 8, 31),
        ("block-size/steady", 4, 2),
        ("sort-memory/study", 3, 8),
        ("dead-rows/study", 2, 8),
        ("frozen-loading/study", 3, 3),
    ],
)
def test_each_study_is_accepted(monkeypatch, name, variants, workloads):
    monkeypatch.chdir((STUDIES / name).parent)
    study = read_study(STUDIES / f"{name}.toml")
    assert (len(variants_of(study)), len(Sweep(study).workloads)) == (variants, workloads)


@pytest.mark.parametrize(
    "place", [("compare", "Sweeps"), ("compare", "Patch series"), ("causes", "Bisecting")]
)
def test_the_manuals_study_files_are_accepted(scratch, place):
    [example] = examples(section(*place), "toml")
    (scratch / "study.toml").write_text(example)
    assert Sweep(read_study(scratch / "study.toml")).workloads


@pytest.mark.wide
def test_the_patches_apply_and_only_add_lines():
    check_buildable([[*variants_of(read_study(STUDIES / "block-size/study.toml")).values()][-1]])
    assert not [path for path in STUDIES.glob("*/*.patch") if re.search(r"(?m)^-(?!-- a/)", path.read_text())]


@pytest.mark.wide
def test_a_frozen_load_leaves_the_vacuum_nothing_to_log(compare, installed):
    variants = [f"{installed},set.study.freeze={way}" for way in ("on", "off")]
    [result] = compare(*variants, workloads=[STUDIES / "frozen-loading/load.toml"], scale=0.1).results
    assert result.on_baseline.counters["wal_records"] < 0.8 * result.on_variant.counters["wal_records"]


@pytest.mark.wide
def test_the_peak_memory_of_a_vacuum_is_its_dead_rows(lab, build):
    for spec in ("stock=16", "stock=17"):
        build(spec)
    workload = f"{STUDIES}/dead-rows/vacuum.toml:dense-memory"
    [result] = library.compare("stock=16", "stock=17", workloads=workload, rounds=3).results
    array_kb = 1_000_000 * 6 / 1024
    assert 0.5 * array_kb < result.on_baseline.value - result.on_variant.value < 1.2 * array_kb
