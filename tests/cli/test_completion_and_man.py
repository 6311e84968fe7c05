import re
import subprocess

import pytest

from pagelab.cli.app import make_app
from pagelab.cli.overview import COMMANDS
from support import output_of


@pytest.fixture(scope="module")
def complete(pagelab):
    script = pagelab("completion", "bash").stdout

    def offered(line):
        call = f'COMP_LINE="{line}"; COMP_WORDS=({line}); COMP_CWORD={line.count(" ")}; _pagelab'
        return output_of("bash", input=f'{script}\n{call}\necho "${{COMPREPLY[@]}}"').split()

    return offered


def test_bash_completes_commands_options_and_choices(complete):
    assert set(complete("pagelab co")) == {"compare", "completion", "convert"}
    assert complete("pagelab builds pru") == ["prune"]
    assert complete("pagelab compare --fail-on-s") == ["--fail-on-slower"]
    assert complete("pagelab initdb --tune-for an") == ["analytics"]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_can_read_their_script(pagelab, shell):
    script = pagelab("completion", shell).stdout
    output_of(shell, "--no-execute" if shell == "fish" else "-n", input=script)
    assert "fail-on-slower" in script


def test_the_man_page_has_every_command_and_no_warning(pagelab):
    page = pagelab("man").stdout
    shown = subprocess.run(
        ["groff", "-man", "-ww", "-Kutf8", "-Tascii", "-P-cbou"], input=page, capture_output=True, text=True
    )
    assert (shown.returncode, shown.stderr) == (0, "")
    assert [name for name in COMMANDS if not re.search(rf"(?m)^ +pagelab {name}\b", shown.stdout)] == []
    assert "--fail-on-slower" in shown.stdout


def test_every_option_says_what_it_does():
    def unexplained(command):
        arguments = (
            command.assemble_argument_collection(parse_docstring=True) if command.default_command else []
        )
        yield from (
            each.name for each in arguments if each.show and each.name[0] == "-" and not each.parameter.help
        )
        for name in command:
            if not name.startswith("-"):
                yield from unexplained(command[name])

    assert list(unexplained(make_app())) == []
