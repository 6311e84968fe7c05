"""The manual's links lead somewhere, and its commands are ones that pagelab takes."""

import re
import shlex

import pytest

from pagelab.cli.app import make_app
from support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md"), *REPOSITORY.glob("studies/**/*.md")]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_and_commands(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    for block in re.findall(r"(?s)```(?:sh|console)\n(.*?)```", text):
        for line in re.findall(r"(?m)^(?:\$ |scripts/)?pagelab (?!exec)(.*?)(?: [<>&|].*)?$", block):
            words = [word for word in shlex.split(line, comments=True) if word != "--verbose"]
            make_app().parse_args(words, exit_on_error=False)


def test_the_readme_leads_to_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert [
        page for page in REPOSITORY.glob("docs/**/*.md") if f"({page.relative_to(REPOSITORY)}" not in readme
    ] == []
