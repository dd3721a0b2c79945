"""What an outline must not offer. It goes by names, and errs towards showing less."""

import re
from collections.abc import Sequence
from itertools import chain

WITHHELD = "rows not shown, since they may hold a secret"

SECRET = re.compile(
    r"pass ?(word|w[oö]rt|wd|phrase|code|key)|pwd\b|\b(pw|pin|cvv|cvc|otp|totp|dsn|senha)\b"
    r"|secrets?\b|secret ?(key|access)|credential|bearer|authorization|connection ?string"
    r"|(api|access|private|auth|licen[cs]e|ssh|signing|encryption) ?key"
    r"|(api|access|auth|refresh|session) ?token|\btoken\b|(recovery|backup) codes?"
    r"|(db|user|admin|root|account|app|master)(pass|key)\b"
    r"|kennwort|mot de passe|contrase|wachtwoord|hasło|пароль|密码|密碼|パスワード|비밀번호"
)
# Often an id or a count, as in `product_key`.
SECRET_UNLESS_NUMBERS = re.compile(r"\b(keys?|tokens|pass|auth|hash|salt|cookie)\b")
VARIABLE = re.compile(r"[A-Z]_(KEY|PASS)$")
URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
ASSIGNMENT = re.compile(r"[=:]\s*\S| is ")
PLAIN_WORDS = re.compile(r"([^\W\d]| )*")
WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+")
NUMBER_OR_NOTHING = re.compile(r"[\d.-]{0,10}|NULL|None")


def is_mentioned(text: str) -> bool:
    return bool(SECRET.search(words_of(text)) or URL_WITH_PASSWORD.search(text))


def is_in_table(title: str, names: Sequence[object], rows: Sequence[Sequence[object]]) -> bool:
    """Values count too, since a table of settings has its names down the side."""
    if any(is_mentioned(str(cell)) for cell in chain([title], names, *rows)):
        return True
    if any(VARIABLE.search(str(cell)) for cell in chain(*rows)):
        return True
    return any(
        SECRET_UNLESS_NUMBERS.search(words_of(str(name)))
        for cells in rows
        for name, value in zip(names, cells, strict=False)
        if not NUMBER_OR_NOTHING.fullmatch(str(value).strip())
    )


def names_one(cells: Sequence[str]) -> bool:
    return any(is_mentioned(cell) or SECRET_UNLESS_NUMBERS.search(words_of(cell)) for cell in cells)


def are_only_names(cells: Sequence[str]) -> bool:
    """A list of settings has no header, and may begin `password,x7` or `password=x7`."""
    if any(is_mentioned(cell) and ASSIGNMENT.search(cell) for cell in cells):
        return False
    return all(map(PLAIN_WORDS.fullmatch, cells)) or (len(cells) > 2 and names_one(cells))


def words_of(text: str) -> str:
    return WORD_BREAK.sub(" ", text).lower()
