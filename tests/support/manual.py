"""Read the pages under docs, and the examples in them."""

import re

from support import REPOSITORY


def page(name):
    [path] = REPOSITORY.glob(f"docs/**/{name}.md")
    return path.read_text()


def section(name, heading):
    """The text under a heading of the second level."""
    return page(name).split(f"\n## {heading}\n")[1].split("\n## ")[0]


def examples(text, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)
