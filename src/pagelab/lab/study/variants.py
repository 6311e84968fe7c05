"""The sides of a comparison: what each is called, what it runs, and what differs that nobody asked for."""

import string
from dataclasses import dataclass, replace

from pagelab.build import (
    Install,
    Spec,
    check_buildable,
    ensure_install,
    ensure_objects,
    find_bindir,
    parse_spec,
)
from pagelab.errors import Refused
from pagelab.lab.analysis.result_types import SeriesStep
from pagelab.lab.study.model import MAX_VARIANTS, Study
from pagelab.lab.study.patch_series import unroll
from pagelab.pgdata.control import Control
from pagelab.pgdata.majors import (
    OLDEST_MAJOR,
)
from pagelab.registry.clusters import format_pairs


@dataclass(frozen=True)
class Variant:
    label: str
    spec: Spec
    install: Install
    can_relink: bool


def parse_variants(study: Study, cluster: Control | None) -> dict[str, Spec]:
    """By label. With a cluster to run on, its version and sizes are the defaults."""
    specs: dict[str, Spec] = {}
    for letter, text in zip(string.ascii_uppercase, study.variants, strict=False):
        own = parse_spec(text)
        spec = parse_spec(study.base, text)
        if cluster and not (spec.bindir or spec.stock):
            version = [] if spec.source else [f"pg={cluster.major}"]
            spec = parse_spec(*version, *format_pairs(cluster.format), study.base, text)
        spec = replace(spec, settings=spec.settings | study.set | own.settings)
        if spec.bindir:
            find_bindir(spec.bindir)
        label = own.name or text.strip() or "default"
        specs[f"{label} ({letter})" if label in specs else label] = spec
    return specs


def with_series(specs: dict[str, Spec], study: Study) -> tuple[dict[str, Spec], list[SeriesStep]]:
    """The series is applied to the first variant, and its steps follow the other variants."""
    if not study.series:
        return specs, []
    previous, base = next(iter(specs.items()))
    base, patched = unroll(study.series, base)
    if len(specs) + len(patched) > MAX_VARIANTS:
        raise Refused(
            f"the series has {len(patched)} patches, and a run has room for {MAX_VARIANTS - len(specs)}",
            hint="Measure it in parts, or look for the slow commit with `pagelab bisect`.",
        )
    specs, steps = specs | {previous: base}, []
    for number, (name, title, spec) in enumerate(patched, 1):
        label = f"{name} ({number})" if name in specs else name
        specs[label] = spec
        steps.append(SeriesStep(label, previous, title))
        previous = label
    return specs, steps


def prepare_variants(specs: dict[str, Spec]) -> list[Variant]:
    check_buildable(specs.values())
    variants = []
    for label, spec in specs.items():
        install = ensure_install(spec)
        if install.major < OLDEST_MAJOR:
            raise Refused(
                f'variant "{label}" is PostgreSQL {install.version}', hint=f"Use {OLDEST_MAJOR} or later."
            )
        can_relink = install.build is not None and ensure_objects(install.build, spec)
        variants.append(Variant(label, spec, install, can_relink))
    return variants


def describe_variant(variant: Variant) -> dict[str, object]:
    """All that is known of its binary, for the run's record."""
    install, build = variant.install, variant.install.build
    return {
        "label": variant.label,
        "spec": str(variant.spec),
        "version": install.version,
        "identity": install.identity,
        "bindir": str(install.bindir),
        "relinked": variant.can_relink,
        "source": build.source if build else "",
        "patches": build.patches if build else [],
        "compiler": build.compiler if build else install.configured("--cc"),
        "configure": install.configured("--configure"),
        "cflags": install.configured("--cflags"),
        "ldflags": install.configured("--ldflags"),
    }


def binary_warnings(variants: list[Variant]) -> list[str]:
    baseline, *others = variants
    warnings = [
        f'"{variant.label}" has assertions on, so its times say little about production.'
        for variant in variants
        if "--enable-cassert" in variant.install.configured("--configure")
    ]
    for variant in others:
        if variant.install.identity == baseline.install.identity:
            continue
        pair = f'"{baseline.label}" and "{variant.label}"'
        if not (baseline.can_relink and variant.can_relink):
            warnings.append(
                f"{pair} are different binaries that could not both be relinked, so a difference of a few "
                "percent may be code layout."
            )
        if unasked := _unasked_differences(baseline, variant):
            warnings.append(f"{pair} also differ in {', '.join(unasked)}.")
        if _is_stock(baseline) != _is_stock(variant):
            warnings.append(
                f"{pair} are a stock binary and a local one; neither is a baseline for the other."
            )
    return warnings


def _is_stock(variant: Variant) -> bool:
    return bool(variant.spec.stock)


def _unasked_differences(first: Variant, second: Variant) -> list[str]:
    def traits(variant: Variant) -> dict[str, object]:
        install = variant.install
        cflags = install.configured("--cflags").split()
        return {
            "compiler": install.build.compiler if install.build else None,
            "libraries": install.build.features if install.build else None,
            "frame pointers": "-fno-omit-frame-pointer" in cflags,
            "optimisation level": [flag for flag in cflags if flag.startswith("-O")][-1:],
            "assertions": "--enable-cassert" in install.configured("--configure"),
            "version": install.version,
        }

    def requests(spec: Spec) -> dict[str, object]:
        return {
            "compiler": spec.cc,
            "libraries": spec.configure,
            "frame pointers": spec.cflags,
            "optimisation level": spec.cflags,
            "assertions": spec.assertions,
            "version": (spec.pg, spec.source, spec.stock, spec.bindir),
        }

    had, asked = (traits(first), traits(second)), (requests(first.spec), requests(second.spec))
    known = [name for name in had[0] if None not in (had[0][name], had[1][name])]
    return [name for name in known if had[0][name] != had[1][name] and asked[0][name] == asked[1][name]]
