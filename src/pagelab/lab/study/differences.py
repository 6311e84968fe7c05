"""Warn of what differs between two variants' binaries, beyond what their SPECs ask for."""

from collections.abc import Iterator

from pagelab.lab.study.variants import Variant


def binary_warnings(variants: list[Variant]) -> list[str]:
    baseline, *others = variants
    warnings = [
        f'"{variant.label}" has assertions on, so its times say little about production.'
        for variant in variants
        if variant.install.has_assertions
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
        if baseline.can_relink and variant.can_relink and baseline.spec.uses_meson != variant.spec.uses_meson:
            warnings.append(f"{pair} were made by different build systems, which give different flags.")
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
            "libraries": (build.features if build else None, (spec.configure, spec.meson)),
            "frame pointers": ("-fno-omit-frame-pointer" in cflags, spec.cflags),
            "optimisation level": (
                [flag for flag in cflags if flag.startswith("-O")][-1:] or None,
                (spec.cflags, spec.meson),
            ),
            "assertions": (install.has_assertions, spec.assertions),
            "version": (install.version, (spec.pg, spec.source, spec.stock, spec.bindir)),
        }

    others = traits(second)
    for name, (value, request) in traits(first).items():
        other_value, other_request = others[name]
        if None not in (value, other_value) and value != other_value and request == other_request:
            yield name
