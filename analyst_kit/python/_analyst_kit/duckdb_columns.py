"""Finds, in one pass over a file, the columns whose values do not all fit their guessed type."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .duckdb_text import literal, quoted

SAMPLED_ROWS = 20_000  # of the 20,480 that DuckDB looks at
INTEGERS = ("bigint", "ubigint", "hugeint")
LONG = 2**53  # from here on, a DOUBLE does not have every integer
# What may be true of a value, as SQL about its {text} or the {number} that this spells.
SIGNS = {
    "fraction": "{number} <> trunc({number})",
    "long": f"abs({{number}}) >= {LONG}",
    "padded": "{text} >= '00' AND {text} < '0:'",  # a zero, then a digit; a pattern is slower
    "time": "contains({text}, ':')",
    "zone": "{text} LIKE '%:%+%' OR {text} LIKE '%:%-%'",
    "not_digits": "NOT regexp_full_match({text}, '-?[0-9]+')",
    "not_number": "NOT regexp_full_match({text}, '-?(0|[1-9][0-9]{{0,14}})([.][0-9]+)?')",
    "filled": "{text} IS NOT NULL",
}

# A column, then the way into it: a field's name, or one of ITEMS.
Path = tuple[Any, ...]
ITEMS = {"list": 0, "map": 1}


class Leaf(NamedTuple):
    path: Path
    type: str


class Table(NamedTuple):
    cursor: Any
    columns: dict[str, Any]  # DuckDB's guesses
    source: Callable[[dict[str, str]], str]  # the SQL that reads it with these types
    is_json: bool
    given: dict[str, str]  # the script's options

    def cures(self) -> dict[Leaf, str]:
        leaves = self.leaves()
        # Making text of JSON's numbers would double the time.
        found = self.signs(
            [(leaf, sign) for leaf in leaves for sign in self.doubts(leaf)],
            read_as="DOUBLE" if self.is_json else "VARCHAR",
        )
        long = [leaf for leaf in leaves if leaf.type == "double" and (leaf, "long") in found]
        if long:
            found |= self.signs([(leaf, "not_digits") for leaf in long], read_as="VARCHAR")
        cures = {leaf: cure(leaf, {s for each, s in found if each == leaf}) for leaf in leaves}
        return {leaf: kind for leaf, kind in cures.items() if kind}

    def leaves(self) -> list[Leaf]:
        empty = self.empty_at_first()
        leaves = (leaf for name, kind in self.columns.items() for leaf in leaves_of((name,), kind))
        return [leaf._replace(type="empty") if leaf.path[0] in empty else leaf for leaf in leaves]

    def empty_at_first(self) -> set[str]:
        """Such a column of a CSV file is taken for text, in which 9 is greater than 10."""
        names = [name for name, kind in self.columns.items() if kind.id == "varchar"]
        if self.is_json or not names:
            return set()
        counts = ", ".join(f"count({quoted(name)})" for name in names)
        query = f"SELECT {counts} FROM (FROM {self.source({})} LIMIT {SAMPLED_ROWS})"
        (found,) = self.cursor.execute(query).fetchall()
        return {name for name, count in zip(names, found, strict=True) if not count}

    def doubts(self, leaf: Leaf) -> list[str]:
        if leaf.type == "null":  # JSON's key that is null throughout the sample stays so
            return ["filled"]
        if leaf.type == "empty":
            return ["filled", "not_digits", "not_number"]
        if leaf.type in INTEGERS:
            return ["fraction", "long"] if self.is_json else ["fraction", "long", "padded"]
        if self.is_json:
            return ["long"] if leaf.type == "double" else []
        if leaf.type == "timestamp":
            return [] if self.given.keys() & {"timestampformat", "timestamp_format"} else ["zone"]
        has_format = self.given.keys() & {"dateformat", "date_format"}
        return ["time"] if leaf.type == "date" and not has_format else []

    def signs(self, asked: list[tuple[Leaf, str]], read_as: str) -> set[tuple[Leaf, str]]:
        """Those that are true of some value."""
        if self.is_json and not asked:
            return set()
        typed = {leaf: "VARCHAR" if leaf.type == "null" else read_as for leaf, _ in asked}
        types = self.retyped(typed, others="VARCHAR")
        tests = [
            f"bool_or({self.anywhere(quoted(leaf.path[0]), leaf.path[1:], sign)})"
            for leaf, sign in asked
        ]
        query = f"SELECT {', '.join(['count(*)', *tests])} FROM {self.source(types)}"
        ((_, *answers),) = self.cursor.execute(query).fetchall()
        return {each for each, answer in zip(asked, answers, strict=True) if answer}

    def anywhere(self, value: str, path: Path, sign: str) -> str:
        if not path:
            return SIGNS[sign].format(text=value, number=self.number(value))
        if isinstance(path[0], str):
            return self.anywhere(f"{value}[{literal(path[0])}]", path[1:], sign)
        items = f"map_values({value})" if path[0] == ITEMS["map"] else value
        return f"list_bool_or([{self.anywhere('item', path[1:], sign)} FOR item IN {items}])"

    def number(self, text: str) -> str:
        for option, plain in (("thousands", "''"), ("decimal_separator", "'.'")):
            if option in self.given:
                text = f"replace({text}, {self.given[option]}, {plain})"
        return f"try_cast({text} AS DOUBLE)"

    def retyped(self, leaves: dict[Leaf, str], others: str | None = None) -> dict[str, str]:
        new = {leaf.path: kind for leaf, kind in leaves.items()}
        names = {path[0] for path in new}
        columns = {name: kind for name, kind in self.columns.items() if name in names}
        return {name: spelled((name,), kind, new, others) for name, kind in columns.items()}


def cure(leaf: Leaf, signs: set[str]) -> str | None:
    if "not_number" in signs:
        return None
    if "filled" in signs:
        return "DOUBLE" if "not_digits" in signs else "BIGINT"
    if "padded" in signs:
        return "VARCHAR"
    if "zone" in signs:
        return "TIMESTAMPTZ"
    if "time" in signs:
        return "TIMESTAMP"
    if "fraction" in signs:
        return "DECIMAL(38, 12)" if "long" in signs else "DOUBLE"
    return "HUGEINT" if leaf.type == "double" and signs == {"long"} else None


def leaves_of(path: Path, kind: Any) -> Iterator[Leaf]:
    if kind.id == "struct":
        for name, field in kind.children:
            yield from leaves_of((*path, name), field)
    elif kind.id in ("list", "map"):
        yield from leaves_of((*path, ITEMS[kind.id]), kind.children[-1][1])
    else:
        yield Leaf(path, kind.id)


def spelled(path: Path, kind: Any, new: dict[Path, str], others: str | None) -> str:
    if kind.id == "struct":
        fields = (f"{quoted(n)} {spelled((*path, n), f, new, others)}" for n, f in kind.children)
        return f"STRUCT({', '.join(fields)})"
    if kind.id in ("list", "map"):
        item = spelled((*path, ITEMS[kind.id]), kind.children[-1][1], new, others)
        return f"{item}[]" if kind.id == "list" else f"MAP(VARCHAR, {item})"
    return new.get(path) or others or str(kind)
