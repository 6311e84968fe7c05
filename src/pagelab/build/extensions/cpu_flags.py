"""Limit an extension to the instruction set of its build.

A Makefile that adds -march=native produces a library that crashes on older processors, although the build
supports them. Wrapper scripts around the compilers remove such flags. A flag other than "native" is kept if
the Makefile gives it to single files, since code that checks the processor at run time is built that way.
"""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from pagelab.build.compile.make import BuildLog
from pagelab.errors import Refused
from pagelab.progress import Notice, report_progress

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


class Compilers:
    """Wrappers around the compilers, which come first on the PATH of a build's commands.

    Flags that the server was compiled with stay, and so do those that the user gave.
    """

    def __init__(self, log: BuildLog, directory: Path, server_flags: str, given: Sequence[str]) -> None:
        self.left_out: list[str] = []
        self._log, self._directory, self._path = log, directory, log.environment["PATH"]
        self._level = _INSTRUCTION_SET_FLAG.findall(server_flags)
        self._allowed = {*self._level, *_INSTRUCTION_SET_FLAG.findall(" ".join(given))}
        self._scripts = {directory / compiler: compiler for compiler in _COMPILERS}
        self._write()
        log.environment = log.environment | {"PATH": f"{directory}:{self._path}"}

    def wrapped(self, variable: str, command: str) -> str:
        """Return the value for a variable such as CC that runs `command` through a wrapper."""
        compiler, _, options = command.strip().partition(" ")
        if compiler in _COMPILERS or not shutil.which(compiler, path=self._path):
            return command
        self._scripts[script := self._directory / variable / Path(compiler).name] = compiler
        self._write()
        return f"{script} {options}".strip()

    def limit_makefile(self, source: Path, variables: Sequence[str]) -> list[str]:
        """Leave out what the Makefile gives to every file, and return further variables for make."""
        values = _ask_make(self._log, source, variables)
        self._leave_out(_INSTRUCTION_SET_FLAG.findall(" ".join(values.values())))
        wrapped = {name: self.wrapped(name, values.get(name, "")) for name in _COMPILER_VARIABLES}
        return [f"{name}={value}" for name, value in wrapped.items() if value != values.get(name, "")]

    def limit_commands(self, database: Path) -> None:
        """Leave out what every command in a compile_commands.json has."""
        commands = json.loads(database.read_text(errors="replace")) if database.exists() else []
        flags = [set(_INSTRUCTION_SET_FLAG.findall(command["command"])) for command in commands]
        self._leave_out(set.intersection(*flags) if flags else ())

    def _leave_out(self, flags: Iterable[str]) -> None:
        self.left_out = sorted(set(flags) - self._allowed)
        self._write()
        if self.left_out:
            report_progress(
                Notice(f"Compiling for the build's CPU level, without {' '.join(self.left_out)}.")
            )

    def _write(self) -> None:
        dropped = sorted({*self.left_out, *_NATIVE_FLAGS} - self._allowed)
        fields = {"dropped": "|".join(dropped) or "''", "path": shlex.quote(self._path)}
        for script, compiler in self._scripts.items():
            if found := shutil.which(compiler, path=self._path):
                script.parent.mkdir(parents=True, exist_ok=True)
                command = shlex.join([found, *self._level])
                script.write_bytes(os.fsencode(_WRAPPER.format(command=command, **fields)))
                script.chmod(0o755)


def _ask_make(log: BuildLog, source: Path, variables: Sequence[str]) -> dict[str, str]:
    """Return the compilers, and the flags that the Makefile gives to every file."""
    recipe = "".join(f"$(info {_ANSWER}{name}=$({name}))" for name in _COMPILER_VARIABLES + _FLAG_VARIABLES)
    lines: list[str] = []
    log.run(["make", *variables, f"--eval=pagelab-show: ; @:{recipe}", "pagelab-show"], source, lines.append)
    answers = (line.removeprefix(_ANSWER).partition("=") for line in lines if line.startswith(_ANSWER))
    return {name: value for name, _, value in answers}
