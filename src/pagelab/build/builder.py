"""Get the build that a SPEC names, making it if it is not there yet."""

import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from pagelab.base.files import digest_of
from pagelab.base.home import home_directory
from pagelab.base.in_use import hold, holding
from pagelab.base.scratch import locked
from pagelab.build.compile.compiler import compile_recipe
from pagelab.build.compile.make import work_directory
from pagelab.build.compile.publish import build_with_key, describe, move_home
from pagelab.build.compile.recipe import Recipe, lineage_of, make_recipe
from pagelab.build.compile.toolchain import MissingTools, describe_losses
from pagelab.build.drafts import add_draft, keep_for_good
from pagelab.build.extensions.installing import (
    COMPILATION_VERSION,
    add_extension,
    extended_lineage,
    extensions_of,
)
from pagelab.build.inventory import matching_builds
from pagelab.build.layouts.libraries import ensure_library_objects
from pagelab.build.layouts.objects import has_objects
from pagelab.build.spec import Spec, parse_spec
from pagelab.build.stock import install_stock, stock_key
from pagelab.errors import Refused
from pagelab.progress import Notice, Progress, report_progress, reporting_to, silent
from pagelab.registry.builds import MANIFEST, Build, list_builds


def ensure_build(spec: str | Spec, progress: Progress | None = None, *, update: bool = False) -> Build:
    """Return a SPEC's build, making it if needed. With `update`, first look for a newer minor release."""
    with reporting_to(progress):
        build = _ensure(parse_spec(spec) if isinstance(spec, str) else spec, update=update, is_draft=False)
    keep_for_good(build)
    return build


def ensure_draft(spec: Spec) -> Build:
    """Return a SPEC's build. If it has to be made, later edits of its source may replace it."""
    return _ensure(spec, update=False, is_draft=True)


@holding()
def _ensure(spec: Spec, *, update: bool, is_draft: bool) -> Build:
    spec = spec.build_only()
    if spec.bindir or (spec.stock and (spec.extensions or spec.make)):
        raise Refused(
            f'"{spec}" is not a build that pagelab keeps',
            hint="Use this SPEC with `pagelab compare`, or run that install's programs directly.",
        )
    if spec.stock:
        key = stock_key(spec.stock)
        return _build_once(key, lambda: install_stock(spec, key), is_draft)
    if spec.extensions or spec.make:
        return _with_extensions(spec, update, is_draft)
    try:
        recipe = make_recipe(spec, update=update)
    except MissingTools:
        # A production machine can use its builds after the compiler has been uninstalled.
        if not update and (existing := matching_builds(spec)):
            return existing[0]
        raise
    return _build_once(recipe.key, lambda: _compile(recipe), is_draft)


def named_or_built(text: str) -> Build:
    """Return the build with this name, or else treat the text as a SPEC."""
    return next((build for build in list_builds() if build.name == text), None) or ensure_build(text)


def check_buildable(specs: Iterable[Spec]) -> None:
    """Refuse a bad source or patch before time is spent on any of the builds."""
    for spec in specs:
        extensions_of(spec)
        if spec.patches or spec.source:
            recipe = make_recipe(spec)
            if build_with_key(recipe.key) is not None:
                continue
            with work_directory() as work, reporting_to(silent):
                recipe.checked_version()
                if recipe.patches:
                    recipe.prepare_tree(work / "postgresql")


def ensure_objects(build: Build, spec: Spec) -> bool:
    """Tell whether the build's server can be relinked. Compile its object files again if they were pruned."""
    if build.objects and not has_objects(build.objects):
        with _build_lock(build.objects), work_directory() as work:
            try:
                recipe = make_recipe(spec)
            except MissingTools:
                return False
            if recipe.key == build.objects and not has_objects(build.objects):
                compile_recipe(recipe, work)
    can_relink = has_objects(build.objects) and all(map(shutil.which, ("ld", spec.cc or "cc")))
    if can_relink:
        ensure_library_objects(build, spec)
    return can_relink


def _build_once(key: str, make: Callable[[], Build], is_draft: bool) -> Build:
    if build := build_with_key(key):
        return build
    with _build_lock(key):
        if build := build_with_key(key):
            return build
        build = make()
        (add_draft if is_draft else keep_for_good)(build)
        return build


def _build_lock(key: str) -> AbstractContextManager[int]:
    waiting = Notice("Another pagelab is making the same build; waiting for it.")
    return locked(Path(home_directory()) / "locks" / key, lambda: report_progress(waiting))


def _compile(recipe: Recipe) -> Build:
    with work_directory() as work:
        staged = describe(
            compile_recipe(recipe, work),
            key=recipe.key,
            lineage=lineage_of(recipe.spec, recipe.source, recipe.patches),
            spec=str(recipe.spec),
            cpu=recipe.spec.cpu,
            cpu_flags=recipe.cpu_flags,
            source=recipe.source.description,
            patches=[f"{patch.name} ({patch.digest})" for patch in recipe.patches],
            compiler=recipe.toolchain.version,
            objects=recipe.key if has_objects(recipe.key) else "",
        )
        for loss in describe_losses(staged.features):
            report_progress(Notice(loss))
        return move_home(staged)


def _with_extensions(spec: Spec, update: bool, is_draft: bool) -> Build:
    """Add the extensions to a copy of the base build, so that the base stays unchanged."""
    extensions = extensions_of(spec)
    identities = [extension.identity for extension in extensions]
    base = _ensure(spec.without_extensions(), update=update, is_draft=is_draft)
    hold(Path(base.directory))
    key = digest_of([base.key, identities, COMPILATION_VERSION])

    def make() -> Build:
        with work_directory() as work:
            copy = work / "pgsql"
            shutil.copytree(base.directory, copy, symlinks=True, ignore=shutil.ignore_patterns(MANIFEST))
            staged = base._replace(
                directory=str(copy),
                key=key,
                lineage=extended_lineage(base.lineage, identities),
                spec=str(replace(spec, pg=spec.pg or ("" if spec.source else str(base.major)))),
                built_at=time.time(),
            )
            for extension in extensions:
                add_extension(staged, extension)
            return move_home(staged)

    return _build_once(key, make, is_draft)
