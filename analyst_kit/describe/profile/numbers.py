"""Decides what the points and commas in a column's numbers mean."""

from collections.abc import Iterator
from typing import NamedTuple

from ..doubts import Doubt
from . import shapes
from .shapes import NumberShape
from .tally import Span, Tally, joined

WITH_POINT_AND_THREE = {shapes.POINT_AND_ZERO, shapes.POINT_AND_THREE}
# The shapes that leave no doubt of the decimal mark.
SURE_SHAPES = {
    ".": {shapes.DECIMAL_POINT, shapes.GROUPED_BY_COMMAS},
    ",": {shapes.DECIMAL_COMMA, shapes.GROUPED_BY_POINTS},
}
THOUSANDS = {".": ",", ",": "."}  # for each decimal mark
MARK_NAMES = {".": "point", ",": "comma"}


class NumberStyle(NamedTuple):
    """A column's decimal mark ("" if it uses both marks), and whether the file proves the mark."""

    decimal: str
    is_sure: bool = True

    def is_grouped(self, shape: NumberShape) -> bool:
        """Return whether, in this style, numbers of the shape have a thousands separator."""
        may_be = shape in WITH_POINT_AND_THREE or shape == shapes.COMMA_AND_THREE
        return bool(shape.thousands) or (may_be and shape.decimal != self.decimal)

    def span(self, tally: Tally) -> Span:
        """Return the count, bounds and sum of the column's numbers, read in this style."""
        return joined(
            span.times(1000) if self.is_grouped(shape) and not shape.thousands else span
            for shape, span in tally.numbers.items()
        )

    def are_whole(self, tally: Tally) -> bool:
        return all(
            shape in shapes.WHOLE_SHAPES or (self.is_grouped(shape) and not shape.thousands)
            for shape in tally.numbers
        )


def sure_marks(tally: Tally) -> set[str]:
    """Return the decimal marks that the column's numbers use unambiguously."""
    return {mark for mark, sure in SURE_SHAPES.items() if not sure.isdisjoint(tally.numbers)}


def style_of(tally: Tally, marks_of_table: set[str], separator: str) -> NumberStyle:
    """Infer the column's decimal mark from its numbers, other columns or the field separator."""
    if marks := sure_marks(tally):
        return NumberStyle(marks.pop() if len(marks) == 1 else "")
    has_points = not WITH_POINT_AND_THREE.isdisjoint(tally.numbers)
    has_commas = shapes.COMMA_AND_THREE in tally.numbers
    if not (has_points or has_commas):
        return NumberStyle(".")
    if len(marks_of_table) == 1:
        return NumberStyle(min(marks_of_table))
    # Files with decimal commas usually separate their fields with semicolons.
    if separator == ";" or has_points_for_thousands(tally):
        return NumberStyle(",", is_sure=False)
    return NumberStyle(".", is_sure=separator == "," or not has_commas)


def has_points_for_thousands(tally: Tally) -> bool:
    """Return whether values like 1.250 and 980 both occur, which suggests 1.250 means 1250.

    A program that writes 980 with no decimals would write the decimal 1.250 as 1.25.
    """
    whole = tally.numbers.get(shapes.WHOLE, Span())
    return shapes.POINT_AND_ZERO in tally.numbers and 10 <= whole.high < 1000


def number_doubts(tally: Tally, style: NumberStyle) -> Iterator[Doubt]:
    """Yield the doubts about how a column's numbers are written."""

    def doubt_of(shape: NumberShape) -> tuple[int, list[str]]:
        return tally.numbers[shape].rows, [tally.examples[shape.pattern]]

    if shapes.ZERO_PADDED in tally.numbers:
        rows, examples = doubt_of(shapes.ZERO_PADDED)
        yield Doubt(kind="leading_zeros", text="leading zeros", rows=rows, examples=examples)
    if shapes.LONG in tally.numbers and style.are_whole(tally):
        rows, examples = doubt_of(shapes.LONG)
        text = "long ids, whose last digits a float loses"
        yield Doubt(kind="long_ids", text=text, rows=rows, examples=examples)
    if tally.rows_with_signs:
        text = "signs or spaces that a script must strip"
        examples = [tally.examples[shapes.NUMBER_WITH_SIGNS]]
        yield Doubt(kind="number_signs", text=text, rows=tally.rows_with_signs, examples=examples)
    yield from separator_doubts(tally, style)


def separator_doubts(tally: Tally, style: NumberStyle) -> Iterator[Doubt]:
    """Yield a doubt if the numbers have a thousands separator or a decimal comma."""
    grouped = [shape for shape in tally.numbers if style.is_grouped(shape)]
    with_commas = [shape for shape in tally.numbers if shape.decimal == ","]
    odd = [*dict.fromkeys(grouped + with_commas)]
    if not odd:
        return
    thousands = THOUSANDS.get(style.decimal, "") if grouped else ""
    if not style.decimal:
        text = "both decimal points and decimal commas"
    elif thousands:
        text = f"a {MARK_NAMES[thousands]} between thousands"
        text += " and a decimal comma" if thousands == "." and with_commas else ""
    else:
        text = "a decimal comma"
    yield Doubt(
        kind="number_separators",
        text=text if style.is_sure else f"probably {text}, though the file cannot tell",
        rows=sum(tally.numbers[shape].rows for shape in odd),
        examples=[tally.examples[odd[0].pattern]],
        decimal=style.decimal,
        thousands=thousands,
        is_sure=style.is_sure,
    )
