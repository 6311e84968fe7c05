"""Write pagelab(1) in roff, from the definitions of the commands."""

import inspect
from collections.abc import Iterator, Mapping

from cyclopts import App, Argument

from pagelab import __version__
from pagelab.cli.overview import COMMANDS, SUMMARY

_EXIT_STATUSES = {
    "0": "The command did its work.",
    "1": "It failed, or a check found a fault.",
    "2": "It refused to start, and changed nothing.",
    "3": "With --fail-on-slower: something is slower.",
    "4": "With --fail-on-unsure: a verdict is unsure.",
}
_ENVIRONMENT = {
    "PAGELAB_HOME": "Holds the builds and the list of known clusters. The default is "
    "~/.local/share/pagelab, or /var/lib/pagelab for root.",
    "PAGELAB_CACHE": "Holds whatever can be made again. The default is ~/.cache/pagelab, or "
    "/var/cache/pagelab for root.",
    "PAGELAB_SOURCES": "Where source code is fetched from, in order. The default is download,apt,pgxn.",
    "PAGELAB_BUILD": "The SPEC or name of the build that exec and the shims must use.",
    "PAGELAB_LOG": "A file that gets every command and SQL statement that pagelab runs, as --verbose shows.",
}


def man_page(app: App) -> str:
    lines = [f'.TH PAGELAB 1 "" "pagelab {__version__}"', ".nh", ".ad l"]
    lines += [".SH NAME", rf"pagelab \- {_text(SUMMARY)}"]
    lines += [".SH SYNOPSIS", _text("pagelab [--verbose] COMMAND [ARGUMENTS]"), ".SH COMMANDS"]
    for name in COMMANDS:
        lines += _sections(app[name], f"pagelab {name}")
    lines += [".SH EXIT STATUS", *_definitions(_EXIT_STATUSES)]
    lines += [".SH ENVIRONMENT", *_definitions(_ENVIRONMENT)]
    lines += [".SH SEE ALSO", "initdb(1), pg_ctl(1), pgbench(1)"]
    return "\n".join(lines) + "\n"


def _sections(command: App, called: str) -> Iterator[str]:
    if command.default_command:
        arguments = [each for each in command.assemble_argument_collection(parse_docstring=True) if each.show]
        operands = [_operand(each) for each in arguments if not each.name.startswith("-")]
        options = ["[OPTIONS]"] if len(operands) < len(arguments) else []
        yield f".SS {_text(' '.join([called, *operands, *options]))}"
        description = (inspect.getdoc(command.default_command) or "").partition("\nArgs:")[0]
        for paragraph in description.strip().split("\n\n"):
            yield from (".PP", _text(paragraph))
        yield from _definitions(
            {_term(each): each.parameter.help for each in arguments if each.parameter.help}
        )
    for name in command:
        if not name.startswith("-"):
            yield from _sections(command[name], f"{called} {name}")


def _operand(argument: Argument) -> str:
    name = argument.name + ("..." if argument.is_var_positional() else "")
    return name if argument.required else f"[{name}]"


def _term(argument: Argument) -> str:
    if not argument.name.startswith("-"):
        return argument.name
    value = "" if argument.is_flag() else "|".join(argument.get_choices() or ["VALUE"])
    names = [name for name in argument.names if name not in argument.negatives]
    return f"{', '.join(names)} {value}".strip()


def _definitions(meanings: Mapping[str, str]) -> Iterator[str]:
    for term, meaning in meanings.items():
        yield from (".TP", rf"\fB{_text(term)}\fR", _text(meaning))


def _text(plain: str) -> str:
    """Escape plain text, so that it is no request and a command can be copied from the page."""
    escapes = {"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", '"': r"\(dq", "~": r"\(ti"}
    return r"\&" + " ".join(plain.split()).translate(str.maketrans(escapes))
