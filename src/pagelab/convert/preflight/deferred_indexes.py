"""Finds the indexes that --defer-index names."""

from collections.abc import Iterable, Iterator

from pagelab.convert.old_cluster.relations import DatabaseSchema, Index, OldCluster
from pagelab.convert.results import described
from pagelab.errors import Refused, did_you_mean


def deferred_indexes(old: OldCluster, names: Iterable[str]) -> frozenset[str | None]:
    """Return their paths. A partitioned index stands for the indexes of all its partitions."""
    return frozenset(index.relation.path for name in names for index in _resolve(old, name))


def _resolve(old: OldCluster, name: str) -> Iterator[Index]:
    own = [
        (schema, index)
        for schema in old.schemas
        for index in schema.indexes.values()
        if not index.relation.is_system
    ]
    matches = [(schema, index) for schema, index in own if name in _spellings(schema, index)]
    if not matches:
        hint = did_you_mean(name, [index.relation.name for _, index in own]) + "`pagelab inspect` lists them."
        raise Refused(f'there is no index "{name}" in the old cluster', hint=hint)
    if len(matches) > 1:
        choices = ", ".join(_spellings(*match)[-1] for match in matches)
        raise Refused(f'several indexes are named "{name}"', hint=f"Choose among {choices}.")
    [(schema, index)] = matches
    if index.enforces_constraint:
        raise Refused(
            f"{described(index.relation)} cannot be deferred",
            detail="It enforces a constraint, which would not hold until the index was rebuilt.",
            hint="Leave it out of --defer-index.",
        )
    for oid, one in schema.indexes.items():
        if one.relation.path and index.relation.oid in schema.lineage(oid):
            yield one


def _spellings(schema: DatabaseSchema, index: Index) -> list[str]:
    relation = index.relation
    return [
        relation.name,
        relation.qualified_name,
        f"{relation.schema}.{relation.name}",
        f"{schema.database.name}.{relation.qualified_name}",
    ]
