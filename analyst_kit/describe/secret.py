"""What an outline must not offer. It goes by names, and errs towards showing less."""

import re
from collections.abc import Sequence
from itertools import chain

WITHHELD = "rows not shown, since they may hold a secret"

SECRET = re.compile(
    r"pass ?(word|w[oö]rt|wd|phrase|code|key)|pwd\b|\b(pw|pins?|cvv|cvc|otp|totp|dsn|senha)\b"
    r"|secrets?\b|secret ?(key|access)|credential|bearer|authorization|connection ?string"
    r"|(api|access|private|auth|licen[cs]e|ssh|signing|encryption) ?key"
    r"|(api|access|auth|refresh|session) ?token|\btoken\b|(recovery|backup) codes?"
    r"|(db|user|admin|root|account|app|master)(pass|key|pin)\b"
    r"|kennwort|mot de passe|contrase|wachtwoord|hasło|пароль|密码|密碼|パスワード|비밀번호"
)
# Often an id or a count, as in `product_key`.
SECRET_UNLESS_NUMBERS = re.compile(r"\b(keys?|tokens|pass|auth|hash|salt|cookie)\b")
PASS = re.compile(r"\bpass\b")
NUMERIC_CODE = re.compile(r"\d{4,}(\.0)?")  # under `pass`, a shorter number is a mark or a count
LOGINS = ("login", "logins")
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
    if is_in_title(title) or any(is_mentioned(str(cell)) for cell in chain(names, *rows)):
        return True
    if any(VARIABLE.search(str(cell)) for cell in chain(*rows)):
        return True
    return any(
        is_in_field(words_of(str(name)), str(value).strip())
        for cells in rows
        for name, value in zip(names, cells, strict=False)
    )


def is_in_title(title: str) -> bool:
    """A name's last word says what it holds: `shop_keys.csv` has keys, `key_figures.csv` none."""
    last_words = [word for part in title.split(".") for word in words_of(part).split()[-1:]]
    has_logins = any(word in LOGINS for word in last_words)
    return has_logins or names_one(last_words) or is_mentioned(title)


def is_in_field(name: str, value: str) -> bool:
    if PASS.search(name) and NUMERIC_CODE.fullmatch(value):
        return True
    return bool(SECRET_UNLESS_NUMBERS.search(name)) and not NUMBER_OR_NOTHING.fullmatch(value)


def names_one(cells: Sequence[str]) -> bool:
    return any(is_mentioned(cell) or SECRET_UNLESS_NUMBERS.search(words_of(cell)) for cell in cells)


def are_only_names(cells: Sequence[str]) -> bool:
    """A list of settings has no header, and may begin `password,x7` or `password=x7`."""
    if any(is_mentioned(cell) and ASSIGNMENT.search(cell) for cell in cells):
        return False
    return all(map(PLAIN_WORDS.fullmatch, cells)) or (len(cells) > 2 and names_one(cells))


def words_of(text: str) -> str:
    return WORD_BREAK.sub(" ", text).lower()
