"""Finds, in one pass over a file, the columns whose values do not all fit DuckDB's guessed type."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from ..digits import LONG
from .quoting import literal, quoted, struct

SAMPLED_ROWS = 20_000  # of the 20,480 that DuckDB looks at
INTEGERS = ("bigint", "ubigint", "hugeint", "bignum")
# The traits that a value may have, each as a SQL test of its {text} or of its {number}.
# {plain} is the text with the script's thousands separator removed, and a decimal point.
TRAIT_TESTS = {
    "fraction": "{number} <> trunc({number})",
    "long": f"abs({{number}}) >= {LONG}",
    # Such as 007, but not 09, which is as often an hour. The comparisons spare the slow pattern.
    "padded": "CASE WHEN {text} >= '00' AND {text} < '0:' THEN {text} SIMILAR TO '[0-9]{{3,}}' END",
    "time": "contains({text}, ':')",
    "not_iso": "NOT regexp_matches({text}, '^ *[0-9]{{4}}[-/]')",
    "zone": "{text} LIKE '%:%+%' OR {text} LIKE '%:%-%'",
    "not_digits": "NOT regexp_full_match({text}, '-?[0-9]+')",
    "not_number": "NOT regexp_full_match({plain}, '-?(0[0-9]?|[1-9][0-9]{{0,14}})([.][0-9]+)?')",
    "filled": "{text} IS NOT NULL",
}

# A column's name, then each step into the column: a field's name, or a value of ITEMS.
Path = tuple[Any, ...]
ITEMS = {"list": 0, "map": 1}


class Leaf(NamedTuple):
    """A column of scalars, or a scalar field nested in a column, and its guessed type."""

    path: Path
    type: str


Traits = dict[Leaf, set[str]]  # each leaf's keys of TRAIT_TESTS that some value satisfies


class FileTable(NamedTuple):
    """A CSV or JSON source, with the queries that check its guessed types against all its rows."""

    cursor: Any
    columns: dict[str, Any]  # DuckDB's guesses
    source: Callable[[dict[str, str]], str]  # gives the SQL that reads the files with these types
    is_json: bool
    given: dict[str, str]  # the script's options
    may_be_numbers: Collection[str] = ()  # columns that DuckDB may have taken for text wrongly

    def scan(self) -> Traits:
        """Read all rows, and return the traits that could prove each leaf's guessed type wrong."""
        leaves = self.leaves()
        # Making text of JSON's numbers would double the time.
        found = self.find_traits(
            [(leaf, trait) for leaf in leaves for trait in self.traits_to_check(leaf)],
            read_as="DOUBLE" if self.is_json else "VARCHAR",
        )
        long = [leaf for leaf in leaves if leaf.type == "double" and (leaf, "long") in found]
        if long:
            found |= self.find_traits([(leaf, "not_digits") for leaf in long], read_as="VARCHAR")
        return {leaf: {trait for each, trait in found if each == leaf} for leaf in leaves}

    def leaves(self) -> list[Leaf]:
        """Return every column's leaves. Text columns that may be numbers get the type "unknown"."""
        unknown = {*self.empty_at_first(), *self.may_be_numbers}
        leaves = (leaf for name, kind in self.columns.items() for leaf in leaves_of((name,), kind))
        return [
            leaf._replace(type="unknown") if leaf.path[0] in unknown else leaf for leaf in leaves
        ]

    def empty_at_first(self) -> set[str]:
        """Return the names of the CSV columns that are empty throughout DuckDB's sample.

        DuckDB takes such a column for text, in which 9 is greater than 10.
        """
        names = [name for name, kind in self.columns.items() if kind.id == "varchar"]
        if self.is_json or not names:
            return set()
        counts = ", ".join(f"count({quoted(name)})" for name in names)
        query = f"SELECT {counts} FROM (FROM {self.source({})} LIMIT {SAMPLED_ROWS})"
        (found,) = self.cursor.execute(query).fetchall()
        return {name for name, count in zip(names, found, strict=True) if not count}

    def traits_to_check(self, leaf: Leaf) -> list[str]:
        """Return the keys of `TRAIT_TESTS` that could prove this leaf's guessed type wrong."""
        if leaf.type == "null":  # DuckDB keeps a JSON key null if it is null in the sample
            return ["filled"]
        if leaf.type == "unknown":
            return ["filled", "not_digits", "not_number"]
        if leaf.type in INTEGERS:
            return ["fraction", "long"] if self.is_json else ["fraction", "long", "padded"]
        if self.is_json:
            return ["long"] if leaf.type == "double" else []
        if leaf.type == "double":
            return ["padded"]
        if leaf.type == "timestamp":
            has_format = self.given.keys() & {"timestampformat", "timestamp_format"}
            return [] if has_format else ["zone", "not_iso"]
        has_format = self.given.keys() & {"dateformat", "date_format"}
        return ["time", "not_iso"] if leaf.type == "date" and not has_format else []

    def find_traits(self, asked: list[tuple[Leaf, str]], read_as: str) -> set[tuple[Leaf, str]]:
        """Scan all rows, and return the (leaf, trait) pairs in `asked` that some value has."""
        if self.is_json and not asked:
            return set()
        typed = {leaf: "VARCHAR" if leaf.type == "null" else read_as for leaf, _ in asked}
        types = self.column_types(typed, others="VARCHAR")
        tests = [
            f"bool_or({self.trait_sql(quoted(leaf.path[0]), leaf.path[1:], trait)})"
            for leaf, trait in asked
        ]
        query = f"SELECT {', '.join(['count(*)', *tests])} FROM {self.source(types)}"
        ((_, *answers),) = self.cursor.execute(query).fetchall()
        return {each for each, answer in zip(asked, answers, strict=True) if answer}

    def trait_sql(self, value: str, path: Path, trait: str) -> str:
        """Return SQL that tests for a trait at `path` in `value`, in any item of a list or map."""
        if not path:
            plain = self.plain_sql(value)
            number = f"try_cast({plain} AS DOUBLE)"
            return TRAIT_TESTS[trait].format(text=value, plain=plain, number=number)
        if isinstance(path[0], str):
            return self.trait_sql(f"{value}[{literal(path[0])}]", path[1:], trait)
        items = f"map_values({value})" if path[0] == ITEMS["map"] else value
        return f"list_bool_or([{self.trait_sql('item', path[1:], trait)} FOR item IN {items}])"

    def plain_sql(self, text: str) -> str:
        """Return SQL that drops a number's thousands separator and makes its decimal a point."""
        if "thousands" in self.given:
            text = f"replace({text}, {self.given['thousands']}, '')"
        if mark := self.given.get("decimal_separator"):
            text = f"translate({text}, {mark} || '.', '.' || {mark})"
        return text

    def column_types(self, leaves: dict[Leaf, str], others: str | None = None) -> dict[str, str]:
        """Return the full SQL type of each column that holds one of `leaves`, with their new types.

        The column's remaining leaves get the type `others`, or else keep their guessed types.
        """
        new = {leaf.path: kind for leaf, kind in leaves.items()}
        names = {path[0] for path in new}
        columns = {name: kind for name, kind in self.columns.items() if name in names}
        return {name: type_sql((name,), kind, new, others) for name, kind in columns.items()}


def corrected_types(traits: Traits) -> dict[Leaf, str]:
    """Return a better SQL type for each leaf that was guessed wrongly."""
    return {leaf: kind for leaf in traits if (kind := corrected_type(leaf, traits[leaf]))}


def cautions_about_zeros(traits: Traits) -> Iterator[str]:
    """Yield a caution for each column guessed as numeric that has a zero-padded value like 007."""
    for leaf, found in traits.items():
        name = leaf.path[0]
        if "padded" in found and has_decimals(leaf, found):
            yield (
                f"Caution: {name!r} has decimals, so a value such as 007 is read as 7."
                f" If they are codes, pass types={struct({name: 'VARCHAR'})}."
            )
        elif "padded" in found:
            yield (
                f"Caution: {name!r} has a value such as 007, so it is read as text, where 9 > 10."
                f" If they are numbers, pass types={struct({name: 'BIGINT'})}."
            )


def has_decimals(leaf: Leaf, traits: set[str]) -> bool:
    return leaf.type == "double" or "fraction" in traits


def corrected_type(leaf: Leaf, traits: set[str]) -> str | None:
    """Return the SQL type that suits values with these traits, or None to keep DuckDB's guess."""
    if traits & {"not_number", "not_iso"}:
        return None
    if "filled" in traits:
        return "DOUBLE" if "not_digits" in traits else "BIGINT"
    if "padded" in traits and not has_decimals(leaf, traits):
        return "VARCHAR"
    if "zone" in traits:
        return "TIMESTAMPTZ"
    if "time" in traits:
        return "TIMESTAMP"
    if "fraction" in traits:
        return "DECIMAL(38, 12)" if "long" in traits else "DOUBLE"
    return "HUGEINT" if leaf.type == "double" and traits == {"long"} else None


def leaves_of(path: Path, kind: Any) -> Iterator[Leaf]:
    """Yield the scalar leaves of a DuckDB type, descending into structs, lists and maps."""
    if kind.id == "struct":
        for name, field in kind.children:
            yield from leaves_of((*path, name), field)
    elif kind.id in ("list", "map"):
        yield from leaves_of((*path, ITEMS[kind.id]), kind.children[-1][1])
    else:
        yield Leaf(path, kind.id)


def type_sql(path: Path, kind: Any, new: dict[Path, str], others: str | None) -> str:
    """Write a DuckDB type as SQL, giving each leaf its type in `new`, or `others`, or its own."""
    if kind.id == "struct":
        fields = (f"{quoted(n)} {type_sql((*path, n), f, new, others)}" for n, f in kind.children)
        return f"STRUCT({', '.join(fields)})"
    if kind.id in ("list", "map"):
        item = type_sql((*path, ITEMS[kind.id]), kind.children[-1][1], new, others)
        return f"{item}[]" if kind.id == "list" else f"MAP(VARCHAR, {item})"
    return new.get(path) or others or str(kind)
