"""The shape of a reply, and the failures that several modules report."""

from typing import Literal, NotRequired, TypedDict

Kind = Literal["driver", "url", "role", "unreachable", "query"]


class Reply(TypedDict):
    text: str  # for a script's rows, the cautions to print
    problem: NotRequired[Kind]
    entries: NotRequired[dict[str, str]]  # of the schema, by table
    short: NotRequired[str]  # the schema, cut to fit in a hook's text
    columns: NotRequired[list[str]]  # of a script's rows
    count: NotRequired[int]  # of a script's rows, so that a stream that is cut short is noticed


class Problem(Exception):
    """A failure whose message is safe to show to the model and to log."""

    def __init__(self, kind: Kind, text: str) -> None:
        super().__init__(text)
        self.kind = kind

    def reply(self) -> Reply:
        return {"text": str(self), "problem": self.kind}


NO_DRIVER = Problem("driver", "A database needs psycopg and pyarrow: install the `analysis` extra.")
STOPPED = Problem("query", "The query was cancelled.")
ROW_TOO_LARGE = Problem("query", "A row is too large to hold in memory. Shorten its values in SQL.")
NO_ANSWER = Problem("unreachable", "Cannot connect to the database: it did not answer in time.")
CONNECTION_LOST = Problem(
    "unreachable", "The connection to the database was lost in mid-query. Try again."
)
