"""Counts what one column holds, a batch at a time, in memory that does not grow."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import reduce
from math import inf
from typing import NamedTuple, Self

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]

from ..doubts import DateOrder
from . import shapes
from .shapes import DateShape, NumberShape

MOST_KNOWN = 1000  # distinct values of one column


class Span(NamedTuple):
    """The count, minimum, maximum and sum of some numbers or dates."""

    rows: int = 0
    low: float = inf
    high: float = -inf
    total: float = 0

    def times(self, factor: int) -> "Span":
        return Span(self.rows, self.low * factor, self.high * factor, self.total * factor)


def joined(spans: Iterable[Span]) -> Span:
    rows, lows, highs, totals = zip(Span(), *spans, strict=True)
    return Span(sum(rows), min(lows), max(highs), sum(totals))


class Values(NamedTuple):
    """Distinct values of a batch, with the count of rows that have each."""

    texts: pa.Array
    counts: pa.Array

    def rows(self) -> int:
        return int(pc.sum(self.counts, min_count=0).as_py())

    def where(self, mask: pa.Array) -> Self:
        return self._replace(texts=self.texts.filter(mask), counts=self.counts.filter(mask))

    def split(self, pattern: str) -> tuple[Self, Self]:
        """Return the values that match the pattern as a whole, and then the others."""
        if not len(self.texts):  # each call compiles its pattern
            return self, self
        matches = pc.match_substring_regex(self.texts, f"^(?:{pattern})$")
        return self.where(matches), self.where(pc.invert(matches))

    def replace(self, pattern: str, replacement: str) -> Self:
        return self._replace(texts=pc.replace_substring_regex(self.texts, pattern, replacement))

    def span(self, figures: pa.Array) -> Span:
        """Return the count, bounds and sum of `figures`, which has one number for each value."""
        bounds = pc.min_max(figures).as_py()
        total = pc.sum(pc.multiply(figures, self.counts.cast(pa.float64()))).as_py()
        return Span(self.rows(), bounds["min"], bounds["max"], total)

    def add_to(self, known: Counter[str]) -> None:
        """Add these counts to `known`, unless `known` already has over `MOST_KNOWN` values."""
        if len(known) <= MOST_KNOWN:
            texts, counts = (each[: MOST_KNOWN + 1].to_pylist() for each in self)
            for text, count in zip(texts, counts, strict=True):
                known[text] += count


class Tally:
    """The counts of one column's values, by shape."""

    def __init__(self) -> None:
        self.nulls = 0
        self.typed_cells: int | None = None  # cells not stored as text, if the format has types
        self.values: Counter[str] = Counter()  # untrimmed, unlike the counters below
        self.missing: Counter[str] = Counter()  # blanks, and codes such as NA
        self.words: Counter[str] = Counter()  # whatever has no other shape
        self.word_rows = 0
        self.numbers: defaultdict[NumberShape, Span] = defaultdict(Span)
        self.rows_with_signs = 0
        self.dates: defaultdict[DateOrder, Span] = defaultdict(Span)  # in seconds since 1970
        self.date_rows: Counter[str] = Counter()  # by pattern
        self.has_times = False
        self.examples: dict[str, str] = {}  # by pattern

    @property
    def number_rows(self) -> int:
        return sum(span.rows for span in self.numbers.values())

    def add(self, column: pa.Array) -> pa.Array:
        """Count one batch of the column. Return the batch's distinct words."""
        self.nulls += column.null_count
        texts, counts = column.drop_null().value_counts().flatten()
        stored = Values(texts.cast(pa.large_string()), counts)
        stored.add_to(self.values)
        trimmed = Values(pc.utf8_trim_whitespace(stored.texts), counts)
        missing, rest = trimmed.split(shapes.MISSING)
        missing.add_to(self.missing)
        numbers, rest = rest.split(shapes.NUMBER)
        self._add_numbers(numbers)
        words, rest = rest.split(shapes.PLAINLY_A_WORD)
        dates, rest = rest.split(shapes.DATE)
        self._add_dates(dates)
        with_signs, rest = rest.split(shapes.NUMBER_WITH_SIGNS)
        self._add_numbers_with_signs(with_signs)
        self._add_words(words)
        self._add_words(rest)
        return pa.concat_arrays([words.texts, rest.texts])

    def _add_words(self, words: Values) -> None:
        words.add_to(self.words)
        self.word_rows += words.rows()

    def _add_numbers(self, rest: Values) -> None:
        for shape in shapes.NUMBER_SHAPES:
            found, rest = rest.split(f"[-+]?({shape.pattern})")
            if not self._note_example(shape.pattern, found):
                continue
            plain = found.texts
            if shape.thousands:
                plain = pc.replace_substring(plain, shape.thousands, "")
            if shape.decimal != ".":
                plain = pc.replace_substring(plain, shape.decimal, ".")
            span = found.span(plain.cast(pa.float64()))
            self.numbers[shape] = joined([self.numbers[shape], span])

    def _add_numbers_with_signs(self, found: Values) -> None:
        if not self._note_example(shapes.NUMBER_WITH_SIGNS, found):
            return
        self.rows_with_signs += found.rows()
        plain = found.replace(shapes.SIGNS, "")
        for pattern, replacement in shapes.TO_PLAIN_MINUS:
            plain = plain.replace(pattern, replacement)
        self._add_numbers(plain)

    def _add_dates(self, found: Values) -> None:
        if not len(found.texts):
            return
        self.has_times |= len(found.split(f".*{shapes.TIME}")[0].texts) > 0
        for shape in shapes.DATE_SHAPES:
            of_shape, found = found.split(f"({shape.pattern})({shapes.TIME})?")
            if self._note_example(shape.pattern, of_shape):
                self._add_dates_of_shape(of_shape, shape)

    def _add_dates_of_shape(self, found: Values, shape: DateShape) -> None:
        """Tally the dates in each order. A date valid in no order, like 45/45/2026, is a word."""
        days = found.replace(shapes.TIME, "").texts.dictionary_encode()
        parts = pc.replace_substring_regex(days.dictionary, shapes.BETWEEN_DATE_PARTS, "/")
        fits = []
        for order, date_format in shape.formats.items():
            moments = pc.strptime(parts, date_format, "s", error_is_null=True)
            seconds = moments.cast(pa.int64()).cast(pa.float64()).take(days.indices)
            fits.append(seconds.is_valid())
            if seconds.null_count < len(seconds):
                span = found.where(fits[-1]).span(seconds.drop_null())
                self.dates[order] = joined([self.dates[order], span])
        is_date = reduce(pc.or_, fits)
        self.date_rows[shape.pattern] += found.where(is_date).rows()
        self._add_words(found.where(pc.invert(is_date)))

    def _note_example(self, pattern: str, found: Values) -> bool:
        """Keep the first value that has the pattern. Return whether any was found."""
        if len(found.texts):
            self.examples.setdefault(pattern, found.texts[0].as_py())
        return len(found.texts) > 0
