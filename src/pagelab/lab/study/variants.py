"""The variants of a comparison: their labels, their builds, and warnings about unintended differences."""

import string
from collections.abc import Iterator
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
from pagelab.pgdata.majors import OLDEST_MAJOR
from pagelab.registry.clusters import format_pairs


@dataclass(frozen=True)
class Variant:
    label: str
    spec: Spec
    install: Install
    can_relink: bool


def parse_variants(study: Study, cluster: Control | None) -> dict[str, Spec]:
    """Return each variant's SPEC by its label. A user's cluster supplies the default version and sizes."""
    specs: dict[str, Spec] = {}
    for letter, text in zip(string.ascii_uppercase, study.variants, strict=False):
        written = parse_spec(text)
        spec = parse_spec(study.base, text)
        if cluster and not (spec.bindir or spec.stock):
            version = [] if spec.source else [f"pg={cluster.major}"]
            spec = parse_spec(*version, *format_pairs(cluster.format), study.base, text)
        spec = replace(spec, settings=spec.settings | study.set | written.settings)
        if spec.bindir:
            find_bindir(spec.bindir)
        label = written.name or text.strip() or "default"
        specs[f"{label} ({letter})" if label in specs else label] = spec
    return specs


def with_series(specs: dict[str, Spec], study: Study) -> tuple[dict[str, Spec], list[SeriesStep]]:
    """Apply the series to the first variant, and append its steps after the other variants."""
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
                "percent may be code layout rather than the change itself."
            )
        if unintended := list(_unintended_differences(baseline, variant)):
            warnings.append(f"{pair} also differ in {', '.join(unintended)}.")
        if bool(baseline.spec.stock) != bool(variant.spec.stock):
            warnings.append(f"{pair} are a stock binary and a local one, so their build options differ too.")
    return warnings


def _unintended_differences(first: Variant, second: Variant) -> Iterator[str]:
    def traits(variant: Variant) -> dict[str, tuple[object, object]]:
        """Return, for each trait, its value in the binary and the part of the SPEC that chooses it."""
        install, spec, build = variant.install, variant.spec, variant.install.build
        cflags = install.configured("--cflags").split()
        return {
            "compiler": (build.compiler if build else None, spec.cc),
            "libraries": (build.features if build else None, spec.configure),
            "frame pointers": ("-fno-omit-frame-pointer" in cflags, spec.cflags),
            "optimisation level": ([flag for flag in cflags if flag.startswith("-O")][-1:], spec.cflags),
            "assertions": ("--enable-cassert" in install.configured("--configure"), spec.assertions),
            "version": (install.version, (spec.pg, spec.source, spec.stock, spec.bindir)),
        }

    others = traits(second)
    for name, (value, request) in traits(first).items():
        other_value, other_request = others[name]
        if None not in (value, other_value) and value != other_value and request == other_request:
            yield name
