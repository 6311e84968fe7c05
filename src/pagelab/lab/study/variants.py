"""The variants of a comparison: their labels and their builds."""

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
from pagelab.pgdata.majors import OLDEST_MAJOR, major_version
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
    return _with_one_build_system(specs)


def _with_one_build_system(specs: dict[str, Spec]) -> dict[str, Spec]:
    """If one variant asks for meson, use it for all that do not say, unless that is the very difference."""
    if not any(spec.uses_meson for spec in specs.values()):
        return specs
    alike = {
        label: replace(spec, system="meson") if _may_use_meson(spec) else spec
        for label, spec in specs.items()
    }

    def distinct(variants: dict[str, Spec]) -> int:
        return len({str(replace(spec, name="")) for spec in variants.values()})

    return alike if distinct(alike) == distinct(specs) else specs


def _may_use_meson(spec: Spec) -> bool:
    is_too_old = spec.pg and not major_version(int(spec.pg.partition(".")[0])).builds_with_meson
    return not (spec.system or spec.meson or spec.configure or spec.bindir or spec.stock or is_too_old)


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
        install = ensure_install(spec, as_draft=True)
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
        "configure": _configure_options(variant),
        "cflags": install.configured("--cflags"),
        "ldflags": install.configured("--ldflags"),
    }


def _configure_options(variant: Variant) -> str:
    """Under meson, pg_config knows no options. The SPEC's own are then all that tells builds apart."""
    return (
        " ".join(["meson", *variant.spec.meson])
        if variant.spec.uses_meson
        else variant.install.configured("--configure")
    )
