"""Limit an extension to the instruction set of its build.

A Makefile that adds -march=native produces a library that crashes on older processors, although the build
supports them. Wrapper scripts around the compilers remove such flags. A flag other than "native" is kept if
the Makefile gives it to single files, since code that checks the processor at run time is built that way.
"""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from pagelab.build.compile.make import BuildLog
from pagelab.errors import Refused

_COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++")
_COMPILER_VARIABLES = ("CC", "CXX", "CLANG")
_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "CFLAGS_SL", "BITCODE_CFLAGS", "BITCODE_CXXFLAGS")
_OWN_VARIABLES = ("DESTDIR", "PG_CONFIG", "USE_PGXS")
_NATIVE_FLAGS = ("-march=native", "-mcpu=native", "-mtune=native")
_INSTRUCTION_SET_FLAG = re.compile(
    r"(?<![\w-])-m(?:arch=|cpu=|avx|amx|sse[34]|ssse|fma|bmi|f16c|popcnt|lzcnt|movbe|abm|adx|aes|vaes|pclmul"
    r"|vpclmul|sha\b|gfni|crc32|cx16|rdrnd|rdseed|xop|xsave)[\w.+-]*"
)
_ANSWER = "pagelab-variable "

_WRAPPER = """#!/bin/sh
for word; do
    shift
    case $word in {dropped}) ;; *) set -- "$@" "$word" ;; esac
done
PATH={path} exec {command} "$@"
"""


def check_variable(text: str) -> str:
    """Return a make variable as it was given, if it is one that a user may set."""
    if not re.match(r"[A-Za-z_]\w*\+?=", text):
        raise Refused(f'"{text}" is not a make variable', hint="Write NAME=VALUE, such as OPTFLAGS=-O3.")
    if (name := re.split(r"\+?=", text)[0]) in _OWN_VARIABLES:
        raise Refused(f"the make variable {name} cannot be given", hint="pagelab sets it for each build.")
    return text


def limit_instruction_set(
    log: BuildLog, source: Path, variables: Sequence[str], server_flags: str, wrappers: Path
) -> tuple[list[str], list[str]]:
    """Put the wrappers on the PATH of `log`. Return further variables for make, and the flags left out.

    Flags that the server was compiled with stay, and so do those that the user gave in `variables`.
    """
    values = _ask_make(log, source, variables)
    level = _INSTRUCTION_SET_FLAG.findall(server_flags)
    allowed = {*level, *_INSTRUCTION_SET_FLAG.findall(" ".join(variables))}
    left_out = sorted(set(_INSTRUCTION_SET_FLAG.findall(" ".join(values.values()))) - allowed)
    dropped = sorted({*left_out, *_NATIVE_FLAGS} - allowed)
    path = log.environment["PATH"]

    def wrap(compiler: str, script: Path) -> None:
        if found := shutil.which(compiler, path=path):
            script.parent.mkdir(parents=True, exist_ok=True)
            fields = {"dropped": "|".join(dropped) or "''", "path": shlex.quote(path)}
            script.write_bytes(os.fsencode(_WRAPPER.format(command=shlex.join([found, *level]), **fields)))
            script.chmod(0o755)

    for compiler in _COMPILERS:
        wrap(compiler, wrappers / compiler)
    overrides = []
    for name in _COMPILER_VARIABLES:
        compiler, _, options = values.get(name, "").strip().partition(" ")
        if compiler and compiler not in _COMPILERS and shutil.which(compiler, path=path):
            wrap(compiler, script := wrappers / name / Path(compiler).name)
            overrides.append(f"{name}={script} {options}".strip())
    log.environment = log.environment | {"PATH": f"{wrappers}:{path}"}
    return overrides, left_out


def _ask_make(log: BuildLog, source: Path, variables: Sequence[str]) -> dict[str, str]:
    """Return the compilers, and the flags that the Makefile gives to every file."""
    recipe = "".join(f"$(info {_ANSWER}{name}=$({name}))" for name in _COMPILER_VARIABLES + _FLAG_VARIABLES)
    lines: list[str] = []
    log.run(["make", *variables, f"--eval=pagelab-show: ; @:{recipe}", "pagelab-show"], source, lines.append)
    answers = (line.removeprefix(_ANSWER).partition("=") for line in lines if line.startswith(_ANSWER))
    return {name: value for name, _, value in answers}
