"""Keep the objects of the libraries that a SPEC's extension= builds, where microbenchmarks live.

A library is loaded at the start of a page, so without relinking its loops would lie alike in every round.
"""

import json
import shutil
from itertools import filterfalse
from pathlib import Path

from pagelab.base.files import remove_tree
from pagelab.base.in_use import hold
from pagelab.base.processes import run_process
from pagelab.base.scratch import locked, scratch_directory
from pagelab.build.compile.make import suits_make, work_directory
from pagelab.build.compile.toolchain import build_environment, default_compiler
from pagelab.build.compile.wrapper import CompilerWrapper
from pagelab.build.extensions.installing import Extension, compile_extension, extensions_of
from pagelab.build.layouts.objects import (
    FUNCTION_SECTIONS,
    LINK_COMMAND,
    can_be_repeated,
    copy_inputs,
    libraries_directory,
    write_link,
)
from pagelab.build.spec import Spec
from pagelab.progress import Step, report_progress, reporting_to, silent
from pagelab.registry.builds import Build


def ensure_library_objects(build: Build, spec: Spec) -> None:
    directory = libraries_directory(build.key)
    hold(directory)
    if not spec.extensions or directory.exists() or not suits_make(Path(build.directory)):
        return
    with locked(directory.with_suffix(".lock")), scratch_directory(directory.parent) as scratch:
        (kept := scratch / "libraries").mkdir()
        for extension in extensions_of(spec):
            report_progress(Step(f"Preparing {extension.name} for relinking"))
            with work_directory() as work, reporting_to(silent):
                _keep_objects(extension, build, spec.cc or default_compiler(), work, kept)
        for library in filterfalse(_links_without_its_source, list(kept.iterdir())):
            remove_tree(library)
        if not directory.exists():
            kept.rename(directory)


def _keep_objects(extension: Extension, build: Build, compiler: str, work: Path, kept: Path) -> None:
    """Compile the extension again with a section for each function, and watch how it is linked."""
    chosen = [variable.removeprefix("CC=") for variable in extension.variables if variable.startswith("CC=")]
    compiler, *options = chosen[-1].split() if chosen else [compiler]
    command = [shutil.which(compiler) or compiler, *options]
    wrapper = CompilerWrapper(
        work / "wrapper" / "pagelab-cc", compile_command=[*command, FUNCTION_SECTIONS], link_command=command
    )
    watched = extension._replace(variables=(*extension.variables, f"CC={wrapper.script}"))
    (work / "extension").mkdir()
    compile_extension(watched, Path(build.bindir), work / "extension")
    for link in wrapper.take_commands():
        name = link.output.name
        is_installed = name.endswith(".so") and Path(build.directory, "lib", name).exists()
        if link.is_link and is_installed and can_be_repeated(link):
            remove_tree(kept / name)
            write_link(kept / name, copy_inputs(command[0], link, kept / name), lists_functions=True)


def _links_without_its_source(library: Path) -> bool:
    """A link may need more than objects, such as a version script. Such a library keeps its one layout."""
    command = [
        *json.loads((library / LINK_COMMAND).read_text()),
        "-o",
        str(library.parent.with_name("trial.so")),
    ]
    return run_process(command, cwd=library, env=build_environment(), capture_output=True).returncode == 0
