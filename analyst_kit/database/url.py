"""Parses the URL, and keeps its secrets out of replies."""

import re

import psycopg
from psycopg.conninfo import conninfo_to_dict

from .replies import Problem, Reply

BAD_URL = Problem(
    "url",
    "The database's URL is not valid. Check its port and its parameters, and percent-encode any "
    "@, /, %, ? or space in its password.",
)
HIDDEN = "[hidden]"


def parameters_of(url: str) -> dict[str, str]:
    if not url.startswith(("postgresql://", "postgres://")) or "\0" in url:
        raise BAD_URL
    try:
        parameters = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, UnicodeError):
        raise BAD_URL from None
    # A bare @ or / in a password makes libpq take a piece of it for the host or the port.
    if "@" in parameters.get("host", "")[1:] or re.search("[^0-9,]", parameters.get("port", "")):
        raise BAD_URL
    return parameters


def without_secrets(reply: Reply, url: str) -> Reply:
    """For a password that the database itself holds, such as in a comment.

    A short one may be a common word, like "postgres": to hide it would spoil names, and reveal it.
    """
    parameters = parameters_of(url)
    secrets = [url, parameters.get("password", ""), parameters.get("sslpassword", "")]
    spellings = [any_spelling(secret) for secret in secrets if len(secret) > len(HIDDEN)]

    def hide(text: str) -> str:
        return re.sub("|".join(spellings), HIDDEN, text)

    hidden = reply.copy()
    hidden["text"] = hide(reply["text"])
    if "entries" in reply:
        hidden["entries"] = {hide(name): hide(line) for name, line in reply["entries"].items()}
    return hidden


def any_spelling(secret: str) -> str:
    """A pattern for it, with any of its characters percent-encoded."""
    return "".join(f"(?:{re.escape(each)}|(?i:%{each.encode().hex('%')}))" for each in secret)
