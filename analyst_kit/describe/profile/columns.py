"""Summarizes each column from its tally: its type, range, values and doubts."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from .. import secret, values
from ..doubts import DateOrder, Doubt
from ..values import masked, quoted_value
from ..wording import counted, cut
from . import dates, numbers, shapes
from .numbers import NumberStyle
from .tally import MOST_KNOWN, Span, Tally

MOST_STRAY_WORDS = 5  # distinct ones; more count as strays only if their rows are rare
RARE = 0.05
MOST_EXAMPLES = 5
LONGEST_CARD = 19
LONG_ID = 16  # characters
# Missing-value codes that may be real values. The others, such as NULL and NaN, are written by
# programs and do mean missing.
MAY_BE_VALUES = ("NA", "None", "N/A", "n/a")
ABBREVIATION = re.compile("[A-Z]{2,5}")
DATE_NAME = re.compile(r"\b(date|day|month|datum|fecha)\b")
SERIAL_DATES = range(25_569, 54_789)  # 1970 to 2049
BOUND = re.compile(r"\d[-.\d]*")
PRIVATE = "values not shown, since they may be private"

Type = Literal["empty", "numbers", "dates", "text"]


class Conventions(NamedTuple):
    """What a table's columns prove about its formats, used to resolve ambiguous columns."""

    separator: str
    is_na_missing: bool
    decimal_marks: set[str]
    date_orders: set[DateOrder]
    missing_codes: set[str]  # codes such as NA that occur in columns of numbers or dates

    @classmethod
    def of(cls, tallies: Sequence[Tally], separator: str, *, is_na_missing: bool) -> "Conventions":
        numeric = [each for each in tallies if type_of(each) == "numbers"]
        dated = [each for each in tallies if type_of(each) == "dates"]
        possible_orders = map(dates.possible_orders, dated)
        return cls(
            separator,
            is_na_missing,
            decimal_marks={mark for each in numeric for mark in numbers.sure_marks(each)},
            date_orders={orders[0] for orders in possible_orders if len(orders) == 1},
            missing_codes={code for each in numeric + dated for code in each.missing},
        )


class Column(NamedTuple):
    """What is known of one column. Its summary and doubts are safe to show."""

    name: str
    place: int
    summary: str
    doubts: list[Doubt]
    tally: Tally
    style: NumberStyle | None  # if it holds numbers

    def doubt(self, kind: str) -> Doubt | None:
        return next((each for each in self.doubts if each["kind"] == kind), None)


def conclude(
    title: str, names: Sequence[str], tallies: Sequence[Tally], conventions: Conventions
) -> list[Column]:
    """Return a `Column`, with its summary and doubts, for each of a table's tallies."""
    settings = secret.values_of_settings(names, lambda place: [*tallies[place].words])
    return [
        conclude_column(title, name, place, tally, conventions, is_private=place in settings)
        for place, (name, tally) in enumerate(zip(names, tallies, strict=True))
    ]


def conclude_column(
    title: str, name: str, place: int, tally: Tally, conventions: Conventions, *, is_private: bool
) -> Column:
    kind = type_of(tally)
    style = None
    extent = ""
    doubts: list[Doubt] = []
    if kind == "numbers":
        style = numbers.style_of(tally, conventions.decimal_marks, conventions.separator)
        extent = number_range(tally, style)
        doubts = [*numbers.number_doubts(tally, style), *stray_words(tally, kind)]
    elif kind == "dates":
        orders = dates.orders_of(tally, conventions.date_orders)
        extent = dates.date_range(tally, orders)
        doubts = [*dates.date_doubts(tally, orders), *stray_words(tally, kind)]
    elif kind == "text":
        doubts = [*codes_among_words(tally, conventions)]

    listed = values_to_list(tally) if kind == "text" or are_codes(doubts) else []
    examples = [example for doubt in doubts for example in doubt.get("examples", [])]
    shown = [*listed, *examples, *BOUND.findall(extent)]
    is_private = is_private or values.is_private(title, name, shown)
    phrases = [type_phrase(tally, kind, style)]
    if is_private:
        phrases += [PRIVATE] if shown else []
    elif listed:
        phrases[0] += f": {', '.join(map(quoted_value, listed))}"
    elif kind == "text":
        phrases[0] += f", {count_of_values(tally)}"
    elif extent:
        phrases[0] += f" {extent}"
    if style and may_be_serial_dates(name, style.span(tally)):
        phrases.append("perhaps Excel's dates, in days since 1899-12-30")
    phrases += blank_phrases(tally, doubts)
    doubts = [safe_to_show(doubt, is_private=is_private) for doubt in doubts]
    return Column(name, place, "; ".join(phrases), doubts, tally, style)


def type_of(tally: Tally) -> Type:
    """Return the column's main type: numbers or dates if other values are few, and else text."""
    number_rows, date_rows = tally.number_rows, tally.date_rows.total()
    figures = max(number_rows, date_rows)
    others = tally.word_rows + min(number_rows, date_rows)
    if not figures:
        return "text" if others or any(tally.missing) else "empty"
    has_many_values = len(tally.values) > values.MOST_VALUES
    has_few_words = len(tally.words) <= MOST_STRAY_WORDS and others == tally.word_rows
    if others <= RARE * figures or (has_few_words and (figures >= others or has_many_values)):
        return "numbers" if number_rows > date_rows else "dates"
    return "text"


def type_phrase(tally: Tally, kind: Type, style: NumberStyle | None) -> str:
    if style:
        return "whole numbers" if style.are_whole(tally) else "numbers"
    return "dates with times" if kind == "dates" and tally.has_times else kind


def count_of_values(tally: Tally) -> str:
    """Return a phrase that counts the distinct values, with their length if they look like ids.

    The length is given because sample rows show long ids cut short.
    """
    filled = [value for value in tally.values if value.strip()]
    is_counted = len(tally.values) <= MOST_KNOWN
    phrase = counted(len(filled), "value") if is_counted else f"over {MOST_KNOWN:,} values"
    if len(lengths := {*map(len, filled)}) == 1 and min(lengths) >= LONG_ID:
        phrase += f" of {min(lengths)} characters"
    return phrase


def number_range(tally: Tally, style: NumberStyle) -> str:
    """Return a phrase for the range, or only the number of digits for ids and card numbers."""
    if not style.decimal:
        return ""
    span = style.span(tally)
    digits = [f"{abs(bound):.0f}" for bound in (span.low, span.high)]
    are_ids = shapes.LONG in tally.numbers and style.are_whole(tally)
    if are_ids or any(len(each) <= LONGEST_CARD and masked(each) != each for each in digits):
        return f"of up to {max(map(len, digits))} digits"
    return f"{span.low:.15g} to {span.high:.15g}"


def may_be_serial_dates(name: str, span: Span) -> bool:
    is_in_range = SERIAL_DATES.start <= span.low and span.high < SERIAL_DATES.stop
    return is_in_range and bool(DATE_NAME.search(secret.words_of(name)))


def values_to_list(tally: Tally) -> list[str]:
    """Return the column's values in order, if they are few. Blanks are not among them."""
    filled = {value: rows for value, rows in tally.values.items() if value.strip()}
    if not values.are_few(len(filled), sum(filled.values())):
        return []
    return sorted(filled, key=lambda value: (value.strip().casefold(), value))


def are_codes(doubts: list[Doubt]) -> bool:
    return any(doubt["kind"] == "leading_zeros" for doubt in doubts)


def blank_phrases(tally: Tally, doubts: list[Doubt]) -> Iterator[str]:
    """Yield a phrase that counts nulls, blanks, and missing-value codes not already in a doubt."""
    named = [
        code for each in doubts if each["kind"] == "missing_codes" for code in each["examples"]
    ]
    counts = {"NULL": tally.nulls, "blank": tally.missing[""]}
    counts |= {repr(code): rows for code, rows in tally.missing.items() if code not in ("", *named)}
    if any(counts.values()):
        yield ", ".join(f"{rows:,} {name}" for name, rows in counts.items() if rows)


def stray_words(tally: Tally, kind: Type) -> Iterator[Doubt]:
    """Yield a doubt if a column of numbers or dates has anything else in it."""
    other_figures = tally.date_rows.total() if kind == "numbers" else tally.number_rows
    if rows := tally.word_rows + other_figures:
        other_shapes = shapes.DATE_SHAPES if kind == "numbers" else shapes.NUMBER_SHAPES
        others = [tally.examples.get(shape.pattern) for shape in other_shapes]
        examples = [*dict(tally.words.most_common(MOST_EXAMPLES)), *filter(None, others)]
        examples = [*dict.fromkeys(examples)][:MOST_EXAMPLES]
        text = f"other text in {counted(rows, 'row')}"
        yield Doubt(kind="stray_words", text=text, rows=rows, examples=examples)


def codes_among_words(tally: Tally, conventions: Conventions) -> Iterator[Doubt]:
    """Yield a doubt if a text column has a word like NA that may be a real category.

    pandas would read that word as missing. Free text gets no doubt, and neither does a word that
    marks missing values in the table's number or date columns, except for NA among abbreviations
    such as EMEA. NA never gets a doubt if the file's quoting shows that it means missing.
    """
    are_abbreviations = all(map(ABBREVIATION.fullmatch, tally.words))
    if not tally.words or not (are_abbreviations or len(tally.values) <= values.MOST_VALUES):
        return
    mean_missing = conventions.missing_codes - ({"NA"} if are_abbreviations else set())
    mean_missing |= {"NA"} if conventions.is_na_missing else set()
    codes = [code for code in MAY_BE_VALUES if tally.missing[code] and code not in mean_missing]
    if rows := sum(tally.missing[code] for code in codes):
        text = f"a word that pandas reads as missing in {counted(rows, 'row')}"
        yield Doubt(kind="missing_codes", text=text, rows=rows, examples=codes)


def codes_among_numbers(column: Column) -> Iterator[Doubt]:
    """Yield a doubt if only a code such as NA makes DuckDB read a column of numbers as text.

    This doubt is kept out of `column.doubts`, since the summary already counts those codes.
    """
    codes = {code: rows for code, rows in column.tally.missing.items() if code and rows}
    are_read = {code.lower().lstrip("-") for code in codes} <= {"nan"}
    if column.style and not are_read and not column.doubts:
        rows, examples = sum(codes.values()), sorted(codes)
        text = f"a code for no value in {counted(rows, 'row')} ({', '.join(map(repr, examples))})"
        yield Doubt(kind="missing_figures", text=text, rows=rows, examples=examples)


def safe_to_show(doubt: Doubt, *, is_private: bool) -> Doubt:
    """Return a copy of the doubt with masked examples, which are also appended to its text.

    A private column's examples are removed.
    """
    is_hidden = is_private and doubt["kind"] != "missing_codes"  # NA is nobody's secret
    examples = [] if is_hidden else doubt["examples"]
    safe = doubt.copy()
    safe["examples"] = [cut(masked(example), values.LONGEST_LISTED) for example in examples]
    if examples:
        safe["text"] += f" ({', '.join(map(quoted_value, examples))})"
    return safe
