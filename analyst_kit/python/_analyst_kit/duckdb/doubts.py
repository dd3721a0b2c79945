"""Works out how a query that DuckDB is about to run will handle a file's doubts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from ..doubts import rules
from ..doubts.verdict import Outcome, Verdict, labelled_columns, title_outcomes
from .columns import INTEGERS
from .inspection import SOME_TYPES
from .quoting import Options, literal, unquoted
from .reader import ReaderCall, rows
from .tokens import Token

if TYPE_CHECKING:
    from describe.doubts import Doubt, FileDoubts

FLOATS = ("double", "float")
SYNONYMS = {"date_format": "dateformat", "timestamp_format": "timestampformat"}
BEFORE_EVERY_COLUMN = ("select", "distinct", ",", ".")


class Read(NamedTuple):
    """One `read_csv` call, with the options that the kit adds and the enclosing statement."""

    cursor: Any
    call: ReaderCall
    added: Options
    statement: list[Token]
    types: dict[str, Any]  # of the result, by label

    def check(self, path: str, doubts: FileDoubts) -> None:
        """Print a caution for each doubt of the file at `path` that will harm this read."""
        labels = list(self.types)
        by_place = dict(enumerate(labels)) if len(labels) == len(doubts["names"]) else {}
        choices = {SYNONYMS.get(name, name) for name in self.call.given} - {*SOME_TYPES}
        has_header = self.call.given.get("header", "").lower() not in ("false", "0")
        outcomes = title_outcomes(doubts, labels, choices) if has_header else []
        for doubt in doubts["of_rows"]:
            if not self.leaves_out(doubt):
                outcomes.append(Outcome(doubt, {rules.ROW}, choices))
        # Files that are joined by name have their columns in any order.
        by_place = {} if "union_by_name" in choices else by_place
        for column, label in labelled_columns(doubts, labels, by_place):
            if self.uses(label):
                own = {*choices, *self.choices_for(label)}
                for doubt in column["doubts"]:
                    results = self.results(path, doubt, self.types[label].id)
                    outcomes.append(Outcome(doubt, results, own, label))
        Verdict(rules.DUCKDB, path, doubts, doubts["duckdb_options"]).announce(outcomes)

    def results(self, path: str, doubt: Doubt, kind: str) -> set[str]:
        """Return the outcomes of a doubt in a column that DuckDB reads as the type `kind`."""
        if kind == "varchar":
            is_date = doubt["kind"] == "date_order"
            return {rules.UNPARSED if is_date else rules.TEXT}
        if kind in (*INTEGERS, *FLOATS, "decimal"):
            decimal = unquoted(self.call.given.get("decimal_separator", "."))
            thousands = unquoted(self.call.given.get("thousands", ""))
            results = {rules.MISREAD} if rules.are_marks_wrong(doubt, decimal, thousands) else set()
            return results | ({rules.ROUNDED} if kind in FLOATS else set())
        if doubt["kind"] == "date_order" and doubt["orders"] != [self.date_order(path, kind)]:
            return {rules.GUESSED}
        return set()

    def date_order(self, path: str, kind: str) -> str | None:
        """Return the order in which DuckDB reads the file's dates or timestamps."""
        if "auto_detect" in self.call.given:  # DuckDB then guesses nothing, and refuses to sniff
            return None
        source = self.call._replace(files=literal(path))
        given = {name: value for name, value in source.given.items() if name != "union_by_name"}
        sniffed = source._replace(given=given).sql(self.added, "sniff")
        ((of_dates, of_times),) = rows(
            self.cursor, f"SELECT DateFormat, TimestampFormat FROM {sniffed}"
        )
        return rules.order_of((of_dates if kind == "date" else of_times) or of_dates or "")

    def words(self) -> list[str]:
        return [unquoted(token.word).lower() for token in self.statement]

    def uses(self, label: str) -> bool:
        """Return whether the statement may use this column. If that is unclear, assume so."""
        words = self.words()
        pairs = pairwise(words)
        has_star = any(word == "*" and before in BEFORE_EVERY_COLUMN for before, word in pairs)
        names_its_columns = words[0] == "select" and not has_star and "columns" not in words
        return label.lower() in words or not names_its_columns

    def choices_for(self, label: str) -> Iterator[str]:
        """Yield "types" if the script sets the column's type, and each function applied to it."""
        for name in self.call.given.keys() & SOME_TYPES:
            ((own,),) = rows(self.cursor, f"SELECT {self.call.given[name]}")
            typed = own if isinstance(own, dict) else list(self.types)[: len(own)]
            if label.lower() in map(str.lower, typed):
                yield "types"
        text = " ".join(self.words())
        name = rf"(?:\w+ \. )?{re.escape(label.lower())}(?!\w)"
        for calls in re.findall(rf"((?:\w+ \( )+){name}", text):
            yield from calls.split()
        if re.search(rf"(?<!\w){name} : ?:", text):
            yield "cast"

    def leaves_out(self, doubt: Doubt) -> bool:
        """Return whether the script excludes the doubt's rows, with `skip` or a WHERE clause."""
        skipped = self.call.given.get("skip", "")
        if skipped.isdigit() and doubt["lines"] and int(skipped) + 1 >= max(doubt["lines"]):
            return True
        words = self.words()
        if "where" not in words:
            return False
        condition = self.statement[words.index("where") :]
        texts = [unquoted(each.word).strip("%^$") for each in condition if each.word[0] == "'"]
        cells = " ".join(doubt.get("examples", [])).lower()
        if not cells:  # the row has no label
            return "null" in words or "" in texts
        return any(len(text) > 1 and text in cells for text in texts)
