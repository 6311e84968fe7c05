"""The commits of a history: which the branch has now, and which of them to measure next."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from pagelab.build import Revision, find_commit, is_ancestor, revisions, short_hash
from pagelab.errors import Refused
from pagelab.lab.commits.history.store import Entry, StoredHistory

_RANGE_HINT = "Write the reference, two dots and the branch: REL_18_0..master"


def split_range(text: str) -> tuple[str, str]:
    """Return the two names of START..END. As in git, one name alone stands for all of its history."""
    if "..." in text or text.count("..") > 1 or not text.strip(". "):
        raise Refused(f'"{text}" is not a range of commits', hint=_RANGE_HINT)
    start, has_dots, end = text.strip().partition("..")
    return (start or "HEAD", end or "HEAD") if has_dots else ("", start)


def list_commits(repository: Path, text: str, earlier: StoredHistory | None) -> list[Revision]:
    """Return the reference, then the commits after it along first parents.

    A history keeps its reference, even if the name that gave it has moved, as master~40 does.
    """
    start, end = split_range(text)
    tip = find_commit(repository, end)
    if earlier and start == split_range(earlier.range)[0]:
        reference = find_commit(repository, earlier.commits[0].commit)
    else:
        reference = find_commit(repository, start) if start else revisions(repository, tip)[0].commit
    if earlier and reference != earlier.commits[0].commit:
        raise Refused(
            f"this history has the reference {earlier.commits[0].short}, and not {short_hash(reference)}",
            detail="Changes against different references cannot be drawn as one trend.",
            hint=f"Give the range {earlier.commits[0].short}..{end}, or choose another --out.",
        )
    if not is_ancestor(repository, reference, tip):
        raise Refused(
            f'the reference, {short_hash(reference)}, is not an ancestor of "{end}"',
            hint="The branch was rewritten from before the reference. Start a new history in another --out."
            if earlier
            else "Give the older commit first. For two branches, start from their `git merge-base`.",
        )
    if reference == tip and not earlier:
        raise Refused(f'there is no commit in the range "{text}"', hint=_RANGE_HINT)
    after = revisions(repository, f"{reference}..{tip}")
    # If the reference came in by a merge, the first parents before that merge do not have it.
    while after and not is_ancestor(repository, reference, after[0].commit):
        del after[0]
    return [*revisions(repository, "--max-count=1", reference), *after]


def take_up(stored: StoredHistory, chain: list[Revision]) -> int:
    """Make `chain` the history's commits, and return how many of the earlier ones have left the branch.

    A new commit inherits the result of a vanished one that had the same files, as after a reworded message.
    No result is used twice, since its noise would then look like a certain change.
    """
    hashes = {each.commit for each in chain}
    gone = sum(each.commit not in hashes for each in stored.commits)
    known = {each.commit: each for each in (*stored.dropped, *stored.commits) if each.state != "untested"}
    orphans = [each for each in known.values() if each.commit not in hashes]
    stored.commits = []
    for revision in chain:
        entry = known.get(revision.commit)
        if not entry and (entry := next((each for each in orphans if each.tree == revision.tree), None)):
            orphans.remove(entry)
        fields = revision._asdict()
        stored.commits.append(entry.model_copy(update=fields) if entry else Entry(**fields))
    stored.commits[0].state, stored.dropped = "measured", orphans
    return gone


def scheduled(commits: list[Entry], every: int) -> Iterator[int]:
    """Yield every Nth commit and the last, if untested. The one before replaces one that is skipped."""
    for start in range(0, len(commits) - 1, every):
        block = range(min(start + every, len(commits) - 1), start, -1)
        usable = next((position for position in block if commits[position].state != "skipped"), None)
        if usable is not None and commits[usable].state == "untested":
            yield usable


def narrowing(commits: list[Entry], suspects: Iterable[tuple[int, int, int]]) -> int | None:
    """Return the commit that best narrows a step, or None if the suspects of all steps have been tried.

    Each step is given by its first and last suspect, and by the position nearest to its likeliest place.
    """
    for first, last, middle in suspects:
        if untested := [at for at in range(first, last + 1) if commits[at].state == "untested"]:
            return min(untested, key=lambda at: abs(at - middle))
    return None
