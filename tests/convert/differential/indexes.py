"""Random indexes. Each has columns of its own, so that no other index can answer its questions."""

from dataclasses import dataclass
from typing import NamedTuple

from differential.model import Question


class Key(NamedTuple):
    """`value` makes a column's value from the number {n}, and different numbers give different keys."""

    column_type: str
    value: str
    key_type: str
    expression: str = "{}"
    setting: str | None = None  # The one that the expression reads.

    def of(self, number):
        return self.expression.format(f"({self.value.format(n=number)})::{self.column_type}")


class Method(NamedTuple):
    name: str
    condition: str = "{key} = {probe}"
    operator_class: str = ""
    options: str = ""
    excludes_with: str | None = None


_MOMENT = "timestamptz '2001-01-01 00:00+00' + {n} * interval '48 hours' + {n} % 2 * interval '20 hours'"
_WORD = "'Größe café ' || {n}"
_SENTENCE = "'the running dogs und Häuser w' || {n}"
_KEYS = [
    Key("int", "{n} * 3", "scalar"),
    Key("numeric", "{n} / 8.0", "scalar", "({} * 2)"),
    Key("text", "md5({n}::text)", "text"),
    Key("text", _WORD, "text", "lower({})"),
    Key("text", _WORD, "text", "plain({})"),
    Key("int[]", "array[{n}, {n} % 5, -1]", "array"),
    Key("jsonb", "jsonb_build_object('n', {n}, 'few', {n} % 7)", "jsonb"),
    Key("int4range", "int4range({n} * 10, {n} * 10 + 5)", "range"),
    Key("point", "point({n}, {n} % 13)", "point"),
    Key("timestamptz", _MOMENT, "scalar", "pinned_day_of({})"),
    Key("timestamptz", _MOMENT, "scalar", "day_of({})", "TimeZone"),
    Key("timestamptz", _MOMENT, "text", "clock_of({})", "TimeZone"),
    Key("text", _SENTENCE, "tsvector", "document({})", "default_text_search_config"),
    Key("text", _SENTENCE, "text", "(document({})::text)", "default_text_search_config"),
    Key("bytea", "int4send({n})", "text", "({}::text)", "bytea_output"),
    Key("date", "date '2001-01-01' + {n}", "text", "spelled({})", "DateStyle"),
    Key("interval", "{n} * interval '1 day 1 minute'", "text", "spelled({})", "IntervalStyle"),
    Key("float8", "{n} / 7.0", "text", "({}::text)", "extra_float_digits"),
    Key("text", _WORD, "text", "tagged({})", "app.lang"),
]
_KEY_NEEDING_LANGUAGE = Key("text", _WORD, "text", "strictly_tagged({})", "app.lang")

_ONE_PAGE = "pages_per_range = 1"  # In a longer range, a wrong summary would still cover most rows.
_ORDERED = [
    Method("btree", excludes_with="="),
    Method("btree", "{key} >= {probe}", "desc nulls last", "fillfactor = 40, deduplicate_items = off"),
    Method("hash", excludes_with="="),
    Method("gin"),
    Method("gist", excludes_with="="),
    Method("brin", options=_ONE_PAGE),
]
# A backslash in the probe would be an escape in a LIKE pattern.
_CONTAINS = r"{key} like '%' || replace({probe}, '\', '\\')"
_MATCHES = "{key} @@ (select string_agg(quote_literal(lexeme), '&') from unnest({probe}))::tsquery"
_OVERLAPS = "{key} && {probe}"
_NEAR = "{key} <@ box({probe}, {probe} + point(20, 5))"
_METHODS = {
    "scalar": _ORDERED,
    "text": [
        *_ORDERED,
        Method("gin", _CONTAINS, "gin_trgm_ops", "fastupdate = off"),
        Method("gist", _CONTAINS, "gist_trgm_ops(siglen = 32)"),
        Method("spgist", excludes_with="="),
        Method("spgist", "{key} ^@ {probe}"),
        Method("brin", operator_class="text_bloom_ops", options=_ONE_PAGE),
    ],
    "tsvector": [Method("gin", _MATCHES), Method("gist", _MATCHES)],
    "array": [Method("gin", "{key} @> {probe}"), Method("gin", "{key} && ({probe})[1:2]")],
    "jsonb": [Method("gin", "{key} @> {probe}", name) for name in ("jsonb_ops", "jsonb_path_ops")],
    "range": [
        Method("gist", _OVERLAPS, excludes_with="&&"),
        Method("spgist", _OVERLAPS, excludes_with="&&"),
        Method("brin", _OVERLAPS, options=_ONE_PAGE),
    ],
    "point": [Method("gist", _NEAR), Method("spgist", _NEAR), Method("spgist", _NEAR, "kd_point_ops")],
}

FIRST_ROW = 1  # No history changes or deletes it, and every predicate holds for it.


@dataclass(frozen=True)
class Index:
    name: str
    table: str
    key: Key
    method: Method
    constraint: str | None = None  # "unique" or "exclusion".
    filter_key: Key | None = None  # The predicate of a partial index reads it.
    includes_id: bool = False
    distinct_keys: int | None = None  # With this, the keys repeat and some are null.

    @property
    def column(self):
        return f"{self.name}_key"

    @property
    def traits(self):
        flags = {
            "partial": self.filter_key,
            "include": self.includes_id,
            "expression": self.key.expression != "{}",
        }
        names = [self.method.name, self.constraint, self.key.setting, *filter(flags.get, flags)]
        return set(filter(None, names))

    def column_types(self):
        filters = {f"{self.name}_filter": self.filter_key.column_type} if self.filter_key else {}
        return {self.column: self.key.column_type} | filters

    def values(self, number):
        """Return the SQL of its columns' values in the row with this number."""
        value = self.key.value.format(n=self._key_number(number))
        if self.distinct_keys:
            value = f"case when {number} % 19 > 0 then {value} end"
        return [value, self.filter_key.value.format(n=number)] if self.filter_key else [value]

    def definition(self, concurrently=False):
        element = f"{self.key.expression.format(self.column)} {self.method.operator_class}"
        rest = " include (id)" * self.includes_id
        rest += f" with ({self.method.options})" * bool(self.method.options)
        rest += f" where ({self._predicate()})" * bool(self.filter_key)
        if self.constraint == "exclusion":
            exclusion = f"exclude using {self.method.name} ({element} with {self.method.excludes_with})"
            return f"alter table {self.table} add constraint {self.name} {exclusion}{rest}"
        verb = f"create{' unique' * (self.constraint == 'unique')} index{' concurrently' * concurrently}"
        return f"{verb} {self.name} on {self.table} using {self.method.name} ({element}){rest}"

    def question(self, number):
        """Ask for the rows that match the key of the row with this number."""
        key, probe = self.key.expression.format(self.column), self.key.of(self._key_number(number))
        condition = self.method.condition.format(key=key, probe=probe)
        return Question(f"select id from {self.table} where {condition} and {self._predicate()}", self.name)

    def _key_number(self, number):
        return f"({number} % {self.distinct_keys})" if self.distinct_keys else number

    def _predicate(self):
        """About half of the rows pass, and a change of the filter's setting changes which."""
        if not self.filter_key:
            return "true"
        text = self.filter_key.expression.format(f"{self.name}_filter")
        return f"(hashtext({text}) & 1 = 0 or id % 1000 = {FIRST_ROW})"


def random_index(rng, name, table, settings, *, may_constrain):
    keys = _KEYS + [_KEY_NEEDING_LANGUAGE] * ("app.lang" in settings.effective)
    key = rng.choice(keys)
    methods, constraint = _METHODS[key.key_type], None
    wish = rng.choices(["unique", "exclusion", None], [2, 1, 6])[0] if may_constrain else None
    able = {
        "unique": [method for method in methods if method.name == "btree"],
        "exclusion": [method for method in methods if method.excludes_with],
    }
    if able.get(wish):
        methods, constraint = able[wish], wish
    method = rng.choice(methods)
    filter_key = rng.choice([key for key in keys if key.key_type == "text"]) if rng.random() < 0.3 else None
    includes_id = method.name in ("btree", "gist", "spgist") and rng.random() < 0.3
    distinct_keys = rng.choice([None, None, 7, 60]) if constraint is None else None
    return Index(name, table, key, method, constraint, filter_key, includes_id, distinct_keys)
