"""What a pass over the pages records about each relation."""

from dataclasses import dataclass, field

from pagelab.convert.results import Finding, RelationSize
from pagelab.storage import Relation


@dataclass
class RelationLog:
    """The sizes and findings of all threads, keyed by old path since databases share some relations."""

    sizes: dict[str | None, RelationSize] = field(default_factory=dict)
    blockers: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    unverified: list[Finding] = field(default_factory=list)
    unready: set[str | None] = field(default_factory=set)  # The indexes that were written empty.
    last_value_ids: list[int] = field(default_factory=list)

    def is_rebuilt(self, relation: Relation) -> bool:
        return relation.path in self.sizes and self.sizes[relation.path].is_rebuilt
