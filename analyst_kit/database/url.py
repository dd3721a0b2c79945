"""Parses the URL, and keeps its secrets out of replies."""

import math
import re
from functools import cache, partial

import psycopg
from psycopg.conninfo import conninfo_to_dict

from .replies import Problem, Reply

BAD_URL = Problem(
    "url",
    "The database's URL is not valid. Check its port and its parameters, and percent-encode any "
    "@, /, %, ? or space in its password.",
)
HIDDEN = "[hidden]"
DEFAULTS = {"connect_timeout": "4"}
SHORTEST_TIMEOUT = 2  # libpq's own floor
UNKNOWN_PARAMETER = re.compile(r'invalid URI query parameter: "([\w.-]{1,60})"$')
# A word, or a few that are joined as in a name, and perhaps a number such as a year.
ORDINARY_WORDS = re.compile(r"(?=.{,20}$)[^\W\d_]+([ _-][^\W\d_]+)*[ _-]?\d{,4}")


def parameters_of(url: str) -> dict[str, str]:
    if not url.startswith(("postgresql://", "postgres://")) or "\0" in url:
        raise BAD_URL
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError) as error:
        raise problem_with(url, str(error).strip()) from None
    parameters = DEFAULTS | {name: str(value) for name, value in given.items()}
    if not re.fullmatch("-?[0-9]{1,9}", parameters["connect_timeout"]):
        raise Problem("url", "The URL's connect_timeout must be a whole number of seconds.")
    # A bare @ or / in a password makes libpq take a piece of it for the host or the port.
    if "@" in parameters.get("host", "")[1:] or re.search("[^0-9,]", parameters.get("port", "")):
        raise BAD_URL
    return parameters


def problem_with(url: str, error: str) -> Problem:
    """Explain why libpq refused the URL, naming no part of it that may belong to a password."""
    unknown = UNKNOWN_PARAMETER.search(error)
    place = unknown and re.search(f"[?&]{re.escape(unknown[1])}=", url)
    if not unknown or not place:
        return BAD_URL
    before, after = url[: place.start()], url[place.start() :]
    if "@" in after and "@" not in before:  # a bare / and ? in the password
        return BAD_URL
    if "password=" in before:
        return Problem("url", "PostgreSQL does not know a parameter after the URL's password.")
    return Problem("url", f"PostgreSQL does not know the URL's parameter {unknown[1]}.")


def seconds_to_connect(parameters: dict[str, str]) -> float:
    """Return the time limit for the whole of connecting.

    libpq's `connect_timeout` applies to each address, and a host often has two. It does not cover
    DNS look-ups either.
    """
    for_each = int(parameters["connect_timeout"])
    addresses = max(2, len(parameters.get("host", "").split(",")))
    return addresses * max(for_each, SHORTEST_TIMEOUT) + 1 if for_each > 0 else math.inf


def without_secrets(reply: Reply, url: str) -> Reply:
    """Return the reply with the URL and its passwords hidden.

    The database itself may contain them, for example in a comment.
    """
    hide = partial(secrets_pattern(url).sub, HIDDEN)
    hidden = reply.copy()
    hidden["text"] = hide(reply["text"])
    if "short" in reply:
        hidden["short"] = hide(reply["short"])
    if "entries" in reply:
        hidden["entries"] = {hide(name): hide(line) for name, line in reply["entries"].items()}
    return hidden


@cache
def secrets_pattern(url: str) -> re.Pattern[str]:
    """Return a pattern that matches the URL and its passwords.

    A password that may be an ordinary word, like "warehouse", is left out. Hiding that word would
    both spoil names and values, and reveal the password.
    """
    parameters = parameters_of(url)
    passwords = [parameters.get("password", ""), parameters.get("sslpassword", "")]
    secrets = [url, *(each for each in passwords if not may_be_ordinary(each))]
    return re.compile("|".join(map(any_spelling, secrets)))


def may_be_ordinary(password: str) -> bool:
    has_ordinary_case = password.islower() or password.isupper() or password.istitle()
    is_wordlike = has_ordinary_case and bool(ORDINARY_WORDS.fullmatch(password))
    return is_wordlike or len(password) <= len(HIDDEN)


def any_spelling(secret: str) -> str:
    """Return a pattern that matches the secret, even with some characters percent-encoded."""
    return "".join(f"(?:{re.escape(each)}|(?i:%{each.encode().hex('%')}))" for each in secret)
