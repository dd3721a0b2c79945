"""Works out how a table that pandas has read was affected by the file's doubts."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import pandas  # type: ignore[import-untyped]

from ..digits import LONG
from ..doubts import rules
from ..doubts.verdict import Outcome, Verdict, example_of, labelled_columns, title_outcomes

if TYPE_CHECKING:
    from typing import TypeGuard

    from describe.doubts import ColumnDoubts, DateOrder, Doubt, FileDoubts

DEFAULTS = {"header": ("infer", 0), "quoting": (0,), "quotechar": ('"',), "skiprows": (0,)}
BY_COLUMN = ("dtype", "converters", "date_format", "parse_dates")
IN_DIGITS = re.compile(r"\s*(\d\d?)[-/.]\d\d?[-/.](\d\d\d\d|\d\d)\b")
MONTHS = 12


class Read:
    """One call of `read_csv` on a doubtful file. It may give several tables, as chunks."""

    def __init__(self, path: str, doubts: FileDoubts, options: dict[str, Any]) -> None:
        self.path = path
        self.dates: dict[Any, Doubt] = {}  # of the columns that are still text, by label
        self._doubts = doubts
        self._options = dict(options)
        self._choices = {name for name, value in options.items() if is_chosen(name, value)}
        self._rows_read = 0

    def check(self, table: Any) -> None:
        """Print a caution for each harm that the file's doubts have done to the table."""
        self._rows_read += len(table)
        levels = [name for name in table.index.names if name is not None]
        labels = [*levels, *table.columns]
        by_place = self._labels_by_place(table)
        outcomes = title_outcomes(self._doubts, labels, self._choices)
        if not outcomes or by_place:  # otherwise the script split the lines in its own way
            outcomes += self._row_outcomes()
        for column, label in labelled_columns(self._doubts, labels, by_place):
            values = table.index.get_level_values(label) if label in levels else table[label]
            if values.ndim == 1 and len(values):
                outcomes += self._column_outcomes(column, label, values)
        advice = self._doubts["pandas_options"]
        Verdict(rules.PANDAS, self.path, self._doubts, advice).announce(outcomes)

    def check_conversion(self, values: Any, options: dict[str, Any]) -> bool:
        """Caution if `to_datetime` may have guessed the date order of one of this read's columns.

        Return whether `values` is such a column. A column is recognized by its label, or by its
        first date if it has been renamed.
        """
        first = first_text(values)
        name = getattr(values, "name", None)
        by_example = [label for label, doubt in self.dates.items() if example_of(doubt) == first]
        label = name if name in self.dates else next(iter(by_example), None)
        if label is None or not IN_DIGITS.match(first):
            return False
        doubt = self.dates[label]
        has_format = options.get("format") not in (None, "mixed")
        is_one_by_one = options.get("format") == "mixed"
        is_guessed = is_order_guessed(doubt, "" if is_one_by_one else first, options)
        results = {rules.GUESSED} if is_guessed else set()
        outcome = Outcome(doubt, results, {"format"} if has_format else set(), label)
        Verdict(rules.TO_DATETIME, self.path, self._doubts).announce([outcome])
        return True

    def _labels_by_place(self, table: Any) -> dict[int, Any]:
        """Return the label of each column whose place in the file is known."""
        width = len(self._doubts["names"])
        names, wanted = self._options.get("names"), self._options.get("usecols")
        if names is None and self._options.get("header") is None:
            return {place: place for place in range(width)}
        if names is not None and len(names) >= width:
            return dict(enumerate(names))
        if names is None and "index_col" in self._choices:
            return {}
        places = range(width) if wanted is None else [] if callable(wanted) else wanted
        labels = table.columns if names is None else names
        if len(places) != len(labels) or not all(map(pandas.api.types.is_integer, places)):
            return {}
        return dict(zip(sorted(places), labels, strict=True))

    def _column_outcomes(self, column: ColumnDoubts, label: Any, values: Any) -> Iterator[Outcome]:
        keys = (label, column["place"])
        choices = {
            name
            for name in self._choices
            if name not in BY_COLUMN or is_for_column(self._options[name], keys)
        }
        for doubt in column["doubts"]:
            if values.dtype.kind in "iuf":
                results = self._results_as_numbers(doubt, values)
            elif values.dtype.kind == "M":
                first = "" if self._options.get("chunksize") else example_of(doubt)
                is_guessed = is_order_guessed(doubt, first, self._options)
                results = {rules.GUESSED} if is_guessed else set()
            elif column["type"] == "dates":
                # Parse_dates=True parses only the index.
                is_index = isinstance(values, pandas.Index)
                is_asked = is_index or is_list(self._options.get("parse_dates"))
                results = {rules.UNPARSED} if is_asked and "parse_dates" in choices else set()
                if doubt["kind"] == "date_order":
                    self.dates[label] = doubt
            else:
                results = {rules.TEXT}
            if self._loses_codes(doubt, keys) and values.hasnans:
                results.add(rules.BLANKS)
            yield Outcome(doubt, results, choices, label)

    def _results_as_numbers(self, doubt: Doubt, values: Any) -> set[str]:
        results = {rules.NUMBERS}
        marks = self._options.get("decimal") or ".", self._options.get("thousands") or ""
        if rules.are_marks_wrong(doubt, *marks):
            results.add(rules.MISREAD)
        if doubt["kind"] == "long_ids" and values.dtype.kind == "f" and (abs(values) >= LONG).any():
            results.add(rules.ROUNDED)
        return results

    def _loses_codes(self, doubt: Doubt, keys: tuple[Any, int]) -> bool:
        """Return whether pandas reads a word like NA as missing, though the script did not ask."""
        options = self._options
        if doubt["kind"] != "missing_codes":
            return False
        if not (options.get("keep_default_na", True) and options.get("na_filter", True)):
            return False
        named = options.get("na_values")
        if isinstance(named, dict):
            named = named.get(keys[0], named.get(keys[1]))
        return not {*doubt["examples"]} <= {*(named if is_list(named) else [named])}

    def _row_outcomes(self) -> Iterator[Outcome]:
        for doubt in self._doubts["of_rows"]:
            fields = doubt.get("fields", 1)
            if not self._has_read(doubt):
                continue
            is_wider = fields > self._doubts["fields"]
            is_exception = doubt["rows"] < self._doubts["rows"]
            if fields == 1:
                yield Outcome(doubt, {rules.ROW}, self._choices)
            # pandas rejects a too-wide row unless usecols is given, and a narrow row loses nothing.
            elif is_wider and is_exception and "usecols" in self._choices:
                yield Outcome(doubt, {rules.SHIFTED}, self._choices)

    def _has_read(self, doubt: Doubt) -> bool:
        """Return whether pandas has read any of the doubt's lines as a data row."""
        skipped, header = self._options.get("skiprows"), self._options.get("header")
        if callable(skipped) or self._options.get("skipfooter", 0) >= doubt["rows"]:
            return False
        is_whole = self._choices.isdisjoint(("nrows", "chunksize", "iterator"))
        if not doubt["lines"]:  # it is near the end of an excerpt
            return "nrows" not in self._choices and not is_list(skipped)
        skipped = {*skipped} if is_list(skipped) else range(skipped or 0)
        last_header = max(header) if is_list(header) else header if isinstance(header, int) else 0
        top = max(self._doubts["header_line"], last_header + 1)
        return any(
            line - 1 not in skipped and line > top and (is_whole or line - top <= self._rows_read)
            for line in doubt["lines"]
        )


def is_chosen(name: str, value: Any) -> bool:
    """Return whether the script has set an option to something other than its default."""
    if name == "header" and value is None:
        return True
    is_plain = isinstance(value, (int, str))
    return not (value is None or value is False or (is_plain and value in DEFAULTS.get(name, ())))


def is_for_column(option: Any, keys: tuple[Any, int]) -> bool:
    """Return whether an option such as `dtype` applies to the column with this label and place."""
    if isinstance(option, defaultdict) or not isinstance(option, (dict, list)):
        return True
    return any(key in option for key in keys)


def is_list(value: Any) -> TypeGuard[Collection[Any]]:
    return bool(pandas.api.types.is_list_like(value))


def first_text(values: Any) -> str:
    """Return the first non-empty string near the start of `to_datetime`'s input, or else ""."""
    if isinstance(values, str):
        return values
    if getattr(values, "ndim", 0) != 1 and not isinstance(values, (list, tuple)):
        return ""
    start = getattr(values, "iloc", values)[:1000]
    return next((each for each in start if isinstance(each, str) and each), "")


def is_order_guessed(doubt: Doubt, first: str, options: dict[str, Any]) -> bool:
    """Return whether pandas' date order is wrong, or is a guess that the file cannot confirm.

    Unless the script chose an order, pandas infers it from the `first` date, if that has a
    four-digit year.
    """
    if doubt["kind"] != "date_order":
        return False
    if options.get("dayfirst") or options.get("yearfirst"):
        chosen: DateOrder = "year first" if options.get("yearfirst") else "day first"
        return chosen not in doubt["orders"]
    parts = IN_DIGITS.match(first)
    is_day_first = parts and int(parts[1]) > MONTHS and not doubt["has_short_years"]
    return doubt["orders"] != ["day first" if is_day_first else "month first"]
