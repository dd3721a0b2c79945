"""Most containers that allow bubblewrap do not let it mount a /proc of its own."""

from . import bubblewrap
from .policy import Policy


def start(policy: Policy, command: list[str]) -> int:
    return bubblewrap.start(policy, command, proc=("--ro-bind", "/proc", "/proc"))
