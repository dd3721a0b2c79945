"""Detects possible secrets, which an outline must not show. In doubt, it assumes a secret."""

import re
from collections import UserString
from collections.abc import Callable, Sequence
from itertools import chain

WITHHELD = "rows not shown, since they may hold a secret"
HIDDEN_CELL = "(withheld)"

SECRET = re.compile(
    r"pass ?(word|w[oö]rt|wd|phrase|code|key)|pwd\b|\b(pw|pins?|cvv|cvc|otp|totp|psk|dsn|senha)\b"
    r"|secrets?\b|secret ?(key|access)|credential|bearer|authorization|connection ?string"
    r"|(api|access|private|auth|licen[cs]e|ssh|signing|encryption) ?key"
    r"|(api|access|auth|refresh|session) ?token|\btoken\b|(recovery|backup) codes?"
    r"|(db|user|admin|root|account|app|master)(pass|key|pin)\b"
    r"|kennwort|mot de passe|contrase|wachtwoord|hasło|пароль|密码|密碼|パスワード|비밀번호"
)
# In a column of numbers, these words name an id or a count, as in `product_key`.
SECRET_UNLESS_NUMBERS = re.compile(r"\b(keys?|tokens|pass|auth|hash|salt|cookie)\b")
PASS = re.compile(r"\bpass\b")
NUMERIC_CODE = re.compile(r"\d{4,}(\.0)?")  # under `pass`, a shorter number is a mark or a count
LOGINS = ("login", "logins")
VARIABLE = re.compile(r"[A-Z]_(KEY|PASS)'?$", re.MULTILINE)  # a cell may have been quoted
VALUE_COLUMN = re.compile(r"\b(values?|val|setting|wert|valeur|valor|valore|waarde)\b")
URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
ASSIGNMENT = re.compile(r"[=:]\s*\S| is ")
PLAIN_WORDS = re.compile(r"([^\W\d]| )*")
WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+")
NUMBER_OR_NOTHING = re.compile(r"[\d.-]{0,10}|NULL|None")


class Hidden(UserString):
    """The marker for a cell that is not shown. It is no `str`, so it is not quoted as text is."""


def is_mentioned(text: str) -> bool:
    """Return whether the text has a word for a secret, or a URL with a password."""
    return bool(SECRET.search(words_of(text)) or URL_WITH_PASSWORD.search(text))


def is_in_table(title: str, names: Sequence[object], rows: Sequence[Sequence[object]]) -> bool:
    """Return whether a table may hold a secret, judged by its title, column names and rows.

    Values are searched too, since a table of settings has the settings' names in its rows.
    """
    if is_in_title(title) or any(is_mentioned(str(cell)) for cell in chain(names, *rows)):
        return True
    if any(VARIABLE.search(str(cell)) for cell in chain(*rows)):
        return True
    return any(
        is_in_field(words_of(str(name)), str(value).strip())
        for cells in rows
        for name, value in zip(names, cells, strict=False)
    )


def values_of_settings(names: Sequence[str], words_in: Callable[[int], list[str]]) -> set[int]:
    """Return the positions of the columns that may hold secret values in a key-value table.

    A value column has a name like `value`, or is the second of two columns. It is returned if
    another column names a secret, such as "api_key". `words_in` gives the words in the column at a
    position.
    """
    places = {place for place, name in enumerate(names) if VALUE_COLUMN.search(words_of(name))}
    places |= {1} if len(names) == 2 else set()
    found = set()
    for other, name in enumerate(names if places else []):
        words = "\n".join(words_in(other))
        if names_a_secret(words):
            found |= places - {other}
        elif words and any_names_a_secret([name]):
            paired = {place for place in places if are_a_pair(name, names[place])}
            found |= (places if len(names) == 2 else paired) - {other}
    return found


def are_a_pair(key_name: str, value_name: str) -> bool:
    """Return whether two columns go together, as `meta_key` does with `meta_value` or `value`."""
    key_start, value_start = (words_of(name).split()[:-1] for name in (key_name, value_name))
    return value_start in ([], key_start)


def hidden_cells(names: Sequence[object], rows: Sequence[Sequence[object]]) -> list[set[int]]:
    """Return, for each row, the places of the cells that may hold a secret.

    In a column that may hold a secret, only that column's cells are hidden. A whole row is hidden
    if one of its cells names a secret, or if its width is wrong and a secret may have shifted to
    another column.
    """
    by_column = [
        [str(each[place]) for each in rows if place < len(each)] for place in range(len(names))
    ]
    columns = {
        place
        for place, (name, cells) in enumerate(zip(map(str, names), by_column, strict=True))
        if is_mentioned(name) or any(is_secret_cell(name, cell) for cell in cells)
    }
    if columns:
        columns |= values_of_settings([*map(str, names)], by_column.__getitem__)

    def is_hidden_whole(cells: Sequence[object]) -> bool:
        has_slipped = len(cells) != len(names) and (bool(columns) or is_in_table("", [], [cells]))
        return has_slipped or any(names_a_secret(str(cell)) for cell in cells)

    return [set(range(len(cells))) if is_hidden_whole(cells) else columns for cells in rows]


def shown_cells(names: Sequence[object], rows: Sequence[Sequence[object]]) -> list[list[object]]:
    """Return the rows with a marker in each cell that may hold a secret."""
    return [
        [Hidden(HIDDEN_CELL) if place in hidden else cell for place, cell in enumerate(cells)]
        for cells, hidden in zip(rows, hidden_cells(names, rows), strict=True)
    ]


def is_secret_cell(name: str, value: str) -> bool:
    return bool(URL_WITH_PASSWORD.search(value)) or is_in_field(words_of(name), value.strip())


def names_a_secret(cell: str) -> bool:
    """Return whether a cell has the name of a secret, whose value may be beside it."""
    return bool(SECRET.search(words_of(cell)) or VARIABLE.search(cell))


def is_in_title(title: str) -> bool:
    """Return whether the name of a file, sheet or table suggests that it holds secrets.

    An ambiguous word counts only at the end of the name: `shop_keys.csv` holds keys, and
    `key_figures.csv` does not.
    """
    last_words = [word for part in title.split(".") for word in words_of(part).split()[-1:]]
    has_logins = any(word in LOGINS for word in last_words)
    return has_logins or any_names_a_secret(last_words) or is_mentioned(title)


def is_in_field(name: str, value: str) -> bool:
    """Return whether a value looks secret under an ambiguous column name, such as key or pass."""
    if PASS.search(name) and NUMERIC_CODE.fullmatch(value):
        return True
    return bool(SECRET_UNLESS_NUMBERS.search(name)) and not NUMBER_OR_NOTHING.fullmatch(value)


def any_names_a_secret(cells: Sequence[str]) -> bool:
    """Return whether any cell has a word for a secret, even an ambiguous word such as key."""
    return any(is_mentioned(cell) or SECRET_UNLESS_NUMBERS.search(words_of(cell)) for cell in cells)


def are_only_names(cells: Sequence[str]) -> bool:
    """Return whether the cells look like column names, with no secret value among them.

    A list of settings has no header, and may begin `password,x7` or `password=x7`.
    """
    if any(is_mentioned(cell) and ASSIGNMENT.search(cell) for cell in cells):
        return False
    return all(map(PLAIN_WORDS.fullmatch, cells)) or (len(cells) > 2 and any_names_a_secret(cells))


def words_of(text: str) -> str:
    """Return the text as lower-case words, split at camel case, digits and punctuation."""
    return WORD_BREAK.sub(" ", text).lower()
