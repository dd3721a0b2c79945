"""Leaves a command a connection to the database helper, since in a sandbox it cannot make one."""

import os

DESCRIPTOR = 100  # past the numbers that shells and scripts choose for their own files


def connect() -> None:
    """Connect to the helper, if there is one, and name the descriptor in the environment."""
    path = os.environ.get("ANALYST_DATABASE_SOCKET")
    if not path:
        return
    import _socket  # `socket` only adds enums, which take 5 ms to import

    channel = _socket.socket(_socket.AF_UNIX)
    channel.setblocking(False)  # a frozen helper must not hold up a command
    if channel.connect_ex(path) == 0:  # otherwise only a query fails, and says why
        os.dup2(channel.fileno(), DESCRIPTOR)
        os.environ["ANALYST_DATABASE_DESCRIPTOR"] = str(DESCRIPTOR)
    channel.close()
