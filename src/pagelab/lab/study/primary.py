"""The comparisons that --primary names. A selector is a few names, all of which a comparison must have."""

from collections.abc import Collection, Iterable, Sequence

from pagelab.errors import Refused, did_you_mean
from pagelab.lab.study.measures import measures_of
from pagelab.lab.study.workload import Point, Workload, label_of


def names_of(workload: str, case: str, point: Point, variant: str, measure: str) -> set[str]:
    """Return every name by which a selector can refer to one comparison."""
    cases = (label_of(workload, each) for each in ("", case, case.partition(",")[0]))
    return {*cases, *(f"{axis}={value}" for axis, value in point.items()), variant, measure}


def is_selected(selector: str, names: Collection[str]) -> bool:
    """Return whether the selector consists of these names, which may themselves contain spaces."""
    selector = selector.strip()
    return selector in names or any(
        is_selected(selector.removeprefix(name), names) for name in names if selector.startswith(f"{name} ")
    )


def check_selectors(selectors: Sequence[str], workloads: Iterable[Workload], variants: Sequence[str]) -> None:
    """Refuse a selector that names no comparison. `variants` are the labels of all but the baseline."""
    comparisons = [
        names_of(workload.name, workload.case, workload.point, variant, measure.name)
        for workload in workloads
        for variant in variants
        for measure in measures_of(workload)
    ]
    for selector in selectors:
        if not any(is_selected(selector, names) for names in comparisons):
            known = sorted({name for names in comparisons for name in names})
            raise Refused(
                f'--primary "{selector}" names no comparison of this run',
                detail=f"The names are {', '.join(known)}.",
                hint=did_you_mean(selector, known)
                + "Give a workload, a variant other than the baseline, a measure or a point of a sweep, "
                "or several of them with spaces between.",
            )
