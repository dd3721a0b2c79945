"""The bytes of the protocol, which the package's docstring describes."""

# The kinds of query, sent on a channel.
ROWS = b"r"
TABLES = b"t"
PREVIEW = b"p"
SAVE = b"f"
SCHEMA = b"s"

# The answers that come before the request, sent on a link.
WAIT = b"w"
BUSY = b"b"
GO = b"g"
