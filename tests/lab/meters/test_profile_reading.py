"""The rules by which samples are counted and compared, on cases that are worked out by hand."""

import pytest

from pagelab.build.compile.recipe import make_recipe
from pagelab.build.spec import parse_spec
from pagelab.lab.meters.profiling.folded import export_folded
from pagelab.lab.meters.profiling.listings import is_division
from pagelab.lab.meters.profiling.profile import compare_profiles
from pagelab.lab.meters.profiling.samples import Attribution, Timed
from pagelab.lab.meters.profiling.sources import patched_file

SCRIPT = """\
   11 100.500000: instruction:  55d0 hot.isra.0+0x1c (/a b/postgres)
   21 100.600000: instruction:  55d0 idle_side+0x0 (/b/postgres)
   99 100.700000: instruction:  55d0 stranger+0x0 (/c/postgres)
   10 100.750000: PERF_RECORD_FORK(12:12):(10:10)
   12 100.760000: PERF_RECORD_FORK(13:13):(12:12)
   13 100.800000: instruction:  55d0 [unknown] (/usr/bin/gzip)
   11 101.500000: instruction:  55d0 between_turns+0x0 (/a b/postgres)
   21 102.500000:       stack: 
\tffffffff81 clear_page+0x7 ([kernel.kallsyms])
\t      1f00 llvm::run(int, char); const+0x10 (/lib/libLLVM.so (deleted))
\t      2f00 main+0x1 (/b/postgres)
\t      3f00 __libc_start_main@@GLIBC_2.34+0x84 (/lib/libc.so.6)

   21 102.600000:       stack: 
\t      4f00 memcpy@GLIBC_2.2.5+0x2 (/lib/libc.so.6)

   21 102.700000: PERF_RECORD_LOST lost 7
"""  # noqa: W291


def test_a_sample_counts_only_for_the_server_that_is_on_the_clock():
    attribution = Attribution({0: [Timed(10, 100, 101)], 1: [Timed(20, 102, 103)]}, {11: 10, 21: 20})
    attribution.read(SCRIPT.splitlines(keepends=True))
    first, second = attribution.tallies[0], attribution.tallies[1]
    assert [(frame.function, frame.offset) for frame in first.instructions] == [("hot", 0x1C), ("[gzip]", 0)]
    assert list(second.stacks) == [
        "main;llvm::run(int, char): const;clear_page_[k]",
        "[partial stack];memcpy",
    ]
    assert (first.stacks, second.instructions, attribution.lost) == ({}, {}, 7)


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        (
            "div %ecx|idivq 0x8(%rsp)|vdivsd %xmm1,%xmm0,%xmm0|udiv w0, w1, w2|divdu r3,r3,r4|remuw a0,a0,a1",
            True,
        ),
        ("call <__udivti3>|bl <__modti3>|fdivrp %st,%st(1)|dlgr %r2,%r4|modud r3,r3,r4", True),
        ("imul $0x7fa0,%r13d,%eax|call <div_var>|mov 0x10(%rip),%rax # <divisor>|dsb ish|ret", False),
    ],
)
def test_divisions_are_known_on_each_architecture(instructions, expected):
    assert {is_division(each) for each in instructions.split("|")} == {expected}


def side(samples, operations=10, divisions=None, label="side"):
    """`divisions` has each function's source lines, or None if the binary lacks the function."""
    unplaced = {"address": "", "text": "div", "samples": 1, "file": "", "line": 0, "inlined_from": ""}
    return {
        "label": label,
        "operations": [operations] * len(next(iter(samples.values()))),
        "samples": samples,
        "modules": dict.fromkeys(samples, "postgres"),
        "stacks": {f"main;{name}": sum(counts) for name, counts in samples.items()},
        "listings": {
            name: {
                "is_present": lines is not None,
                "hottest": [],
                "divisions": [unplaced | {"source": line} for line in lines or ()],
            }
            for name, lines in (divisions or {}).items()
        },
        "warnings": [],
    }


def recorded(old, new):
    sides = {"0": old, "1": new}
    return {"per": "operation", "sample_seconds": 1e-3, "stack_seconds": 1e-3, "sides": sides, "warnings": []}


def test_the_rank_is_by_time_for_each_operation_and_not_by_share_or_ratio():
    old = side({"large": [1000] * 3, "tiny": [1] * 3, "steady": [500] * 3, "gone": [40] * 3})
    new = side({"large": [2200] * 3, "tiny": [20] * 3, "steady": [1000] * 3}, operations=20)
    suspects = compare_profiles(recorded(old, new), 0, 1).suspects
    assert [(each.function, round(each.change_seconds * 1e3, 1)) for each in suspects] == [
        ("large", 10),
        ("tiny", 0.9),
        ("gone", -4),
    ]


def test_one_unlucky_layout_does_not_make_a_suspect():
    old = side({"planted": [0] * 8, "unlucky": [300] * 8})
    new = side({"planted": [40] * 8, "unlucky": [301, 299, 900, 302, 300, 298, 700, 303]})
    planted, unlucky = compare_profiles(recorded(old, new), 0, 1).suspects
    assert (planted.function, unlucky.variant_seconds) == ("planted", pytest.approx(301.5e-4))


def test_noise_is_the_spread_between_passes_and_at_least_that_of_counting():
    old, new = side({"even": [100] * 3, "wild": [100] * 3}), side({"even": [101] * 3, "wild": [0, 100, 500]})
    wild, even = compare_profiles(recorded(old, new), 0, 1).suspects
    assert even.noise_seconds == pytest.approx(1.96 * 603**0.5 / 30 * 1e-3, rel=0.01)
    assert wild.noise_seconds == pytest.approx(4.303 * 26.46 / 3**0.5 * 1e-3, rel=0.01)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"f": ["a / b"]}, {"f": ["c / d", "a / b"]}, [("variant", "c / d")]),
        ({"f": ["a / b"]}, {"f": []}, [("baseline", "a / b")]),
        ({"f": ["a / b"]}, {"f": ["a / renamed"]}, []),
        ({"f": None}, {"f": ["a / b"]}, [("variant", "a / b")]),
        ({"f": None, "caller": ["a / b"]}, {"f": ["a / b"]}, []),  # It was inlined there.
        ({}, {"f": ["a / b"]}, []),  # Its code could not be read.
    ],
)
def test_a_division_is_pointed_out_only_if_the_other_side_lacks_it(old, new, expected):
    pair = recorded(side({"f": [1] * 3}, divisions=old), side({"f": [9] * 3}, divisions=new))
    [suspect] = compare_profiles(pair, 0, 1).suspects
    assert [(each.side, each.instruction.source) for each in suspect.divisions] == expected


def test_folded_files_stay_in_the_run_whatever_the_names(tmp_path):
    pair = recorded(side({"f": [1, 2, 3]}, label="../../x"), side({"f": [9] * 3}, label="\udcff" * 300))
    for workload in ("..", "a/b", "a:b"):
        export_folded(pair, tmp_path, workload)
    files = sorted(tmp_path.glob("profiles/*/*.folded"))
    assert len(files) == 6
    assert files[0].read_text() == "main;f 200000\n"


def test_one_source_file_is_patched_as_its_whole_tree_was(repository, scratch):
    base = repository.commit("Add two", **{"a.c": "one\n", "z.c": "last\n"})
    repository.commit("Change both", **{"a.c": "one\ntwo\n", "z.c": "very\nlast\n", "new.c": "made\n"})
    repository.commit("And again", **{"z.c": "the\nvery\nlast\n"})
    repository.git("format-patch", "--output-directory=../v1", base)
    repository.git("checkout", "--quiet", base)
    repository.git("archive", "--prefix=top/", "--output=../source.tar", base)
    for source in (f"my repo@{base}", "my repo", "source.tar"):
        recipe = make_recipe(parse_spec(f"source={source},patch=v1"))
        found = [patched_file(recipe, name) for name in ("a.c", "z.c", "new.c")]
        assert found == [b"one\ntwo\n", b"the\nvery\nlast\n", b"made\n"]
