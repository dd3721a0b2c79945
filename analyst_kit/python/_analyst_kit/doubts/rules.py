"""The rules for cautions: for each library and doubt, the harmful outcome and how to fix it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from describe.doubts import DateOrder, Doubt, Kind

# The possible outcomes of a doubt in a read. Each is also the phrase that a caution uses.
TEXT = "was read as text, which neither sorts nor adds up"
UNPARSED = "was left as text, which does not sort by date"
NUMBERS = "was read as numbers"
ROUNDED = "was read as floats"
MISREAD = "was read with the wrong marks"
BLANKS = "has lost values"
GUESSED = "may have its days, months or years swapped"
ROW = "was read as data"
NAMES = "was taken for the header"
SHIFTED = "may have its cells in the wrong columns"

DATE_ORDERS: dict[str, DateOrder] = {"d": "day first", "m": "month first", "y": "year first"}
PANDAS_TYPE = "dtype converters"
PANDAS_QUOTE = "quoting quotechar escapechar dialect"
DUCKDB_TYPE = "types columns all_varchar"
STRIPPING = "replace regexp_replace regexp_extract translate trim ltrim rtrim substr substring"


class Rule(NamedTuple):
    """A harmful outcome of one kind of doubt, and the fix that its caution suggests.

    `cure` is a template. `Verdict` fills in its fields, such as `as_text`: the option that reads a
    column as text.
    """

    kind: Kind
    outcome: str
    # Options, or SQL functions applied to the column, whose use silences the caution.
    settled_by: str
    cure: str
    # Option names, separated by spaces. If the catalogue recommends either of the first two, the
    # caution suggests the catalogue's values for these options in place of `cure`.
    advised: str = ""


CONVERT = "Pass {as_text}, then strip the marks and convert."
DROP = "Drop it before you count or add up."

# fmt: off
PANDAS = (
    Rule("missing_codes", BLANKS, "converters", "Pass keep_default_na=False.",
         advised="keep_default_na na_values"),
    Rule("leading_zeros", NUMBERS, PANDAS_TYPE, "If they are codes, pass {as_text}."),
    Rule("long_ids", ROUNDED, PANDAS_TYPE, "Pass {as_text}, or 'Int64' if they fit."),
    Rule("number_signs", TEXT, PANDAS_TYPE, CONVERT),
    Rule("number_separators", TEXT, PANDAS_TYPE, CONVERT, advised="decimal thousands"),
    Rule("number_separators", MISREAD, "converters", CONVERT, advised="decimal thousands"),
    Rule("date_order", GUESSED, "date_format", "Pass date_format={date_format}."),
    Rule("date_order", UNPARSED, "date_format", "Pass date_format={date_format}."),
    Rule("stray_words", TEXT, PANDAS_TYPE,
         "Pass {as_text}, judge those rows, then use pd.to_numeric(errors='coerce')."),
    Rule("stray_words", UNPARSED, "",
         "Pass {as_text}, judge those rows, then use pd.to_datetime(errors='coerce')."),
    Rule("titles", NAMES, "skiprows header names", "Pass skiprows.", advised="skiprows"),
    Rule("total_row", ROW, "", DROP, advised="skiprows"),
    Rule("second_header", ROW, "", DROP, advised="skiprows"),
    Rule("row_width", ROW, f"comment {PANDAS_QUOTE}", DROP, advised="skiprows"),
    Rule("row_width", SHIFTED, f"comment names {PANDAS_QUOTE}",
         "Pass header=None, skiprows={header_line}, names=range({fields}), and mend those rows."),
    Rule("open_quote", ROW, PANDAS_QUOTE, "Pass quoting=3, and check that row."),
)
TO_DATETIME = (
    Rule("date_order", GUESSED, "format", "Pass format={date_format} to pd.to_datetime."),
)

# Uneven rows are reported by `duckdb.layout`, and leading zeros by `duckdb.columns`.
DUCKDB = (
    Rule("long_ids", ROUNDED, DUCKDB_TYPE, "Pass {as_text}."),
    Rule("number_signs", TEXT, f"{DUCKDB_TYPE} {STRIPPING}", CONVERT),
    Rule("number_separators", TEXT, f"{DUCKDB_TYPE} {STRIPPING}", CONVERT,
         advised="decimal_separator thousands nullstr types"),
    Rule("number_separators", MISREAD, "", CONVERT,
         advised="decimal_separator thousands nullstr types"),
    Rule("date_order", GUESSED, "dateformat timestampformat", "Pass {date_option}={date_format}."),
    Rule("date_order", UNPARSED, f"{DUCKDB_TYPE} strptime try_strptime",
         "Pass {as_text}, and use strptime with {date_format}."),
    Rule("stray_words", TEXT, f"{DUCKDB_TYPE} {STRIPPING} cast try_cast nullif",
         "Pass {as_text}, judge those rows, then use TRY_CAST."),
    Rule("missing_figures", TEXT, f"{DUCKDB_TYPE} cast try_cast nullif",
         "Pass {as_text}, and use TRY_CAST.", advised="nullstr"),
    Rule("titles", NAMES, "skip names column_names columns", "Pass skip.", advised="skip"),
    Rule("total_row", ROW, "", "Leave it out with WHERE."),
    Rule("second_header", ROW, "", "Leave it out with WHERE, or read each table by itself."),
)
# fmt: on


def are_marks_wrong(doubt: Doubt, decimal: str, thousands: str) -> bool:
    """Return whether this decimal mark and thousands separator misread the column's numbers."""
    if doubt["kind"] != "number_separators":
        return False
    has_own_marks = (decimal, thousands) != (".", "")
    if has_own_marks and not doubt["is_sure"]:
        return False
    if not doubt["decimal"]:  # the column has both styles
        return has_own_marks
    return thousands == doubt["decimal"] or decimal == doubt["thousands"]


def order_of(date_format: str) -> DateOrder | None:
    """Return the order of a `strptime` format, such as "day first", or None if it has no date."""
    first = re.search(r"%-?([dmyY])", date_format)
    return DATE_ORDERS[first[1].lower()] if first else None
