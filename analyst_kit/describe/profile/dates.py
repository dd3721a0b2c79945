"""Decides whether a column's dates are day first or month first, or that the file cannot tell."""

import re
from collections.abc import Iterator
from datetime import date, timedelta

from ..doubts import DateOrder, Doubt
from . import shapes
from .tally import Tally

EPOCH = date(1970, 1, 1)
DOUBTFUL_SHAPES = (shapes.YEAR_LAST, shapes.SHORT_YEAR)
DATE_AND_TIME = re.compile(r"\d+(?P<joint>\D)\d+\D\d+(?P<time>.*)")
SAME_IN_BOTH_ORDERS = re.compile(r"0?(\d\d?)[-/.]0?\1[-/.]\d{4}")  # as in a series of years
TIME_FORMATS = (
    (r"\d+:\d+:\d+\.\d+", "%H:%M:%S.%f"),
    (r"\d+:\d+:\d+", "%H:%M:%S"),
    (r"\d+:\d+", "%H:%M"),
    (r"%H(.*?)[AaPp][Mm]", r"%I\1%p"),
    (r"[-+]\d{4}$", "%z"),
)


def possible_orders(tally: Tally) -> list[DateOrder]:
    """Return the date orders, such as day first, in which all the column's dates are valid."""
    spans = {
        order: span.high - span.low
        for order, span in tally.dates.items()
        if span.rows == tally.date_rows.total()
    }
    # 28/03/26 could be in 2028, but a month of days is likelier than one day in each of 28 years.
    others = [span for order, span in spans.items() if order != "year first"]
    if others and spans.get("year first", 0) >= min(others):
        spans.pop("year first", None)
    return list(spans)


def orders_of(tally: Tally, orders_of_table: set[DateOrder]) -> list[DateOrder]:
    """Return the column's possible date orders, narrowed to one if other columns prove it."""
    orders = possible_orders(tally)
    is_proved = len(orders_of_table) == 1 and orders_of_table <= {*orders}
    return [*orders_of_table] if is_proved else orders


def date_range(tally: Tally, orders: list[DateOrder]) -> str:
    """Return a phrase for the earliest and latest dates, for each order if the orders disagree."""
    ranges = {
        order: f"{as_date(tally.dates[order].low)} to {as_date(tally.dates[order].high)}"
        for order in orders
    }
    if len({*ranges.values()}) == 1:
        return ranges[orders[0]]
    return ", or ".join(f"{dates} if {order}" for order, dates in ranges.items())


def as_date(seconds: float) -> date:
    return EPOCH + timedelta(seconds=seconds)


def date_doubts(tally: Tally, orders: list[DateOrder]) -> Iterator[Doubt]:
    """Yield a doubt if the dates are in digits, and do not begin with a four-digit year."""
    found = [shape for shape in DOUBTFUL_SHAPES if tally.date_rows[shape.pattern]]
    filled = (each for each in tally.values if each.strip() not in tally.missing)
    if not found or all(map(SAME_IN_BOTH_ORDERS.match, filled)):
        return
    example = tally.examples[found[0].pattern]
    formats = {order: format_like(example, each) for order, each in found[0].formats.items()}
    doubt = Doubt(
        kind="date_order",
        text=f"the file cannot tell whether {' or '.join(orders)}",
        rows=sum(tally.date_rows[shape.pattern] for shape in found),
        examples=[example],
        orders=orders,
        date_formats=[formats[order] for order in orders if order in formats]
        or [*formats.values()],
        has_short_years=shapes.SHORT_YEAR in found,
    )
    if not orders:
        doubt["text"] = "some are day first and some are not"
    elif len(orders) == 1:
        doubt["text"] = orders[0]
        if len(+tally.date_rows) == 1:
            doubt["date_format"] = formats[orders[0]]
        else:
            doubt["text"] += ", but not all in one format"
    yield doubt


def format_like(example: str, date_format: str) -> str:
    """Adapt a `strptime` format to the example's separator, and to its time if it has one."""
    parts = DATE_AND_TIME.fullmatch(example)
    assert parts  # both doubtful shapes begin with three numbers
    time = parts["time"]
    for pattern, replacement in TIME_FORMATS:
        time = re.sub(pattern, replacement, time, count=1)
    # Drop an unrecognized time, so that text from the file never ends up in the advice.
    is_known = re.fullmatch(r"(%[A-Za-z]|[TZ,.: ])*", time)
    return date_format.replace("/", parts["joint"]) + (time if is_known else "")
