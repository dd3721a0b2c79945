"""Lets a script query the team's PostgreSQL database.

    from analyst_database import query

    sales = query("select * from sales where day >= %s", [start])

The server's database helper runs the query, so a script needs no password and no network.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .client import QueryError, query

__all__ = ["QueryError", "query"]


def __getattr__(name: str) -> object:
    """Import the client on first use. It needs pandas, and every script imports `inheritance`."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import client

    return getattr(client, name)
