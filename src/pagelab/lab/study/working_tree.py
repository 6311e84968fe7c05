"""The variants of `pagelab compare` without a SPEC: a working tree, and where its branch began."""

from pathlib import Path

from pagelab.build import find_merge_base, has_changes_since, short_hash
from pagelab.errors import Refused
from pagelab.progress import Notice, report_progress


def working_tree_variants(directory: Path) -> tuple[str, str]:
    repository, commit, branch = base = find_merge_base(directory)
    origin = "HEAD" if branch == "HEAD" else f"its merge base with {branch}"
    if not has_changes_since(base):
        raise Refused(
            f"the working tree does not differ from {origin}",
            hint="Edit it, or name the baseline yourself: pagelab compare source=.@HEAD~1 source=.",
        )
    report_progress(Notice(f"Comparing the working tree with {origin}, {short_hash(commit)}."))
    return f"source={repository}@{commit},name=base", f"source={repository},name=patched"
