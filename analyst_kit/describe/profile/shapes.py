"""The shapes that a cell's text can have, as patterns for RE2. The first that matches counts."""

import re
from typing import NamedTuple

from ..doubts import DateOrder

# What pandas reads as missing, with the empty cell.
MISSING_CODES = {
    "", "NA", "N/A", "n/a", "None", "NULL", "null", "NaN", "nan", "-NaN", "-nan", "<NA>", "#N/A",
    "#NA", "#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN",
}  # fmt: skip
MISSING = "|".join(map(re.escape, sorted(MISSING_CODES)))


class NumberShape(NamedTuple):
    """A way to write a number, without its plus or minus sign."""

    pattern: str
    decimal: str = "."
    thousands: str = ""


WHOLE = NumberShape(r"0?\d|[1-9]\d{1,14}")
ZERO_PADDED = NumberShape(r"0\d{2,39}(\.\d+)?")
LONG = NumberShape(r"\d{16,40}")
WHOLE_SHAPES = {WHOLE, ZERO_PADDED, LONG}
# These three are ambiguous: the mark may be a decimal mark or a thousands separator.
POINT_AND_ZERO = NumberShape(r"[1-9]\d{0,2}\.\d\d0")
POINT_AND_THREE = NumberShape(r"[1-9]\d{0,2}\.\d{3}")
COMMA_AND_THREE = NumberShape(r"[1-9]\d{0,2},\d{3}", decimal=",")
# An unsigned exponent has at most two digits, so that a code such as 12E456 is not a number.
DECIMAL_POINT = NumberShape(r"(\d+\.\d*|\.\d+|\d{1,40})([eE]([-+]\d{1,3}|\d\d?))?|(?i:inf)")
DECIMAL_COMMA = NumberShape(r"\d*,\d+([eE][-+]?\d\d?)?", decimal=",")
GROUPED_BY_COMMAS = NumberShape(r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?", thousands=",")
GROUPED_BY_POINTS = NumberShape(r"[1-9]\d{0,2}(\.\d{3})+(,\d+)?", decimal=",", thousands=".")
NUMBER_SHAPES = (
    WHOLE, ZERO_PADDED, LONG, POINT_AND_ZERO, POINT_AND_THREE, COMMA_AND_THREE, DECIMAL_POINT,
    DECIMAL_COMMA, GROUPED_BY_COMMAS, GROUPED_BY_POINTS,
)  # fmt: skip
UNSIGNED = "|".join(shape.pattern for shape in NUMBER_SHAPES)
NUMBER = f"[-+]?({UNSIGNED})"

PLAINLY_A_WORD = r"\D*"  # no digits, so most text skips the costly patterns below

# Bytes that are not UTF-8 appear as \xNN. The ones here are Windows-1252's no-break space and
# currency signs.
SPACE = r"(\pZ|\\xa0)"
UNIT = r"([A-Z]{0,2}\p{Sc}|\\x80|\\xa3|\\xa5|%|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|[SND][EOK]K|kr|zł)"
GAP = rf"({SPACE}|['\x{{2019}}])"
MINUS = r"[-\x{2212}]"
AMOUNT = (
    rf"({UNIT}{SPACE}*)?{MINUS}?({UNSIGNED}|[1-9]\d{{0,2}}({GAP}\d{{3}})+([.,]\d+)?)"
    rf"({SPACE}*{UNIT})?"
)
NUMBER_WITH_SIGNS = rf"({MINUS}|\+)?{AMOUNT}|{AMOUNT}-|({UNIT}{SPACE}*)?\({AMOUNT}\)"
SIGNS = f"{UNIT}|{GAP}"
# After `SIGNS` are removed, these rewrite (5), 5- and a Unicode minus as a plain minus.
TO_PLAIN_MINUS = ((r"^\((.*)\)$|^(.*)-$", r"-\1\2"), (rf"^\+?{MINUS}+", "-"))


class DateShape(NamedTuple):
    """A date pattern, and its `strptime` format for each order, with `/` between the parts."""

    pattern: str
    formats: dict[DateOrder, str]


def in_any_order(date_format: str) -> dict[DateOrder, str]:
    return {"day first": date_format, "month first": date_format, "year first": date_format}


YEAR = r"([12]\d{3}|9999|0001)"
MONTH_NAME = "[A-Za-z]{3,9}"
TIME = r"(T|,? +)\d\d?:\d\d.*"
YEAR_LAST = DateShape(
    rf"\d\d?[-/.]\d\d?[-/.]{YEAR}", {"day first": "%d/%m/%Y", "month first": "%m/%d/%Y"}
)
SHORT_YEAR = DateShape(
    r"\d\d?/\d\d?/\d\d|\d\d-\d\d-\d\d|\d\d\.\d\d\.\d\d",  # 1.2.10 is a version
    {"day first": "%d/%m/%y", "month first": "%m/%d/%y", "year first": "%y/%m/%d"},
)
DATE_SHAPES = (
    DateShape(rf"{YEAR}[-/.]\d\d?[-/.]\d\d?", in_any_order("%Y/%m/%d")),
    YEAR_LAST,
    SHORT_YEAR,
    DateShape(rf"\d\d?[- ]{MONTH_NAME}[- ]{YEAR}", in_any_order("%d/%b/%Y")),
    DateShape(rf"\d\d?-{MONTH_NAME}-\d\d", in_any_order("%d/%b/%y")),
    DateShape(rf"{MONTH_NAME} \d\d?,? {YEAR}", in_any_order("%b/%d/%Y")),
)
DATE = f"({'|'.join(shape.pattern for shape in DATE_SHAPES)})({TIME})?"
BETWEEN_DATE_PARTS = "[-/., ]+"
