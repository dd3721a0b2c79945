"""Decides which stored values the model may be shown unasked, and how each is cut and quoted.

File profiles and the database schema both use these rules, so this module imports no library.
"""

import re
from collections.abc import Collection

from . import secret
from .wording import cut, printable

MOST_VALUES = 25  # a column with more distinct values is not listed, in a profile or in the schema
LONGEST_LISTED = 40  # characters shown of one listed value
KEPT_CHARACTERS = 4  # characters left visible when a key or a card number is masked

EMAIL_ADDRESS = re.compile(r"[^\s@]@[\w-]+\.\w")
# Digits after a point are a fraction, not a card. The 14-digit and 13-digit forms are Diners Club
# and old Visa numbers.
CARD_NUMBER = re.compile(
    r"(?<!\d)(?<!\d\.)"
    r"(\d{15,}|3\d{13}\b|4\d{12}\b|\d{4}([ .-])\d{4,6}\2\d{4,5}(\2\d{1,4})*)"
)
LONG_TOKEN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_+/=-]{15,}")
LONG_MIXED_RUN = re.compile(r"(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{16}|[A-Za-z]{40}")
# Not keys: the end of 1.2345678901234567e-05, or a time such as 20260101T100000Z.
FIGURE_WITH_A_LETTER = re.compile(r"\d{1,20}[eE][-+]\d{1,3}|\d{8}T\d{6,9}Z?")
CHANGE_OF_KIND = re.compile(r"[a-z](?=[A-Z0-9])|[A-Z](?=[0-9])|[0-9](?=[A-Za-z])")
WORD = re.compile("[A-Z]?[a-z]{3,}|_")
SHARE_OF_WORDS_IN_A_NAME = 0.7  # a long token is a name if words make up this share of it
MOST_CHANGES_IN_A_NAME = 5  # a random key changes between cases and digits more often


def are_few(distinct: int, rows: int) -> bool:
    """Return whether a column has few distinct values, averaging at least two rows each."""
    return 0 < distinct <= MOST_VALUES and 2 * distinct <= rows


def may_be_listed(table: str, column: str, values: Collection[str], rows: int) -> bool:
    """Return whether a column's distinct `values`, which fill `rows` rows, may all be shown."""
    return are_few(len(values), rows) and not is_private(table, column, values)


def is_private(table: str, column: str, values: Collection[str]) -> bool:
    """Return whether a column with these values may hold a secret or an email address."""
    has_address = any(map(EMAIL_ADDRESS.search, values))
    return has_address or secret.is_in_table(table, [column], [[value] for value in values])


def quoted_value(value: str) -> str:
    """Quote a value as SQL does, masked, shortened, and with invisible characters escaped."""
    return "'" + printable(cut(masked(value), LONGEST_LISTED)).replace("'", "''") + "'"


def masked(text: str) -> str:
    """Mask card numbers and key-like tokens in the text, keeping only their first characters."""
    text = LONG_TOKEN.sub(
        lambda token: start_of(token) if is_like_a_key(token[0]) else token[0], text
    )
    return CARD_NUMBER.sub(start_of, text)


def masked_name(text: str) -> str:
    """Mask a header as `masked` does, but keep long names that are made of words.

    A header needs masking because it may really be a row of data.
    """
    text = LONG_TOKEN.sub(lambda token: token[0] if is_words(token[0]) else masked(token[0]), text)
    return CARD_NUMBER.sub(start_of, text)


def is_words(token: str) -> bool:
    return sum(map(len, WORD.findall(token))) >= SHARE_OF_WORDS_IN_A_NAME * len(token)


def is_like_a_key(token: str) -> bool:
    if FIGURE_WITH_A_LETTER.fullmatch(token):
        return False
    changes = len(CHANGE_OF_KIND.findall(token))
    return changes > MOST_CHANGES_IN_A_NAME or bool(LONG_MIXED_RUN.search(token))


def start_of(found: re.Match[str]) -> str:
    return cut(found[0], KEPT_CHARACTERS)
