"""python -IS launch.py WALL POLICY COMMAND

WALL is a back end's name, POLICY a file that policy.py describes, and COMMAND a line for bash.
"""

import os
import sys

CANNOT_CONFINE = 126  # a shell's status for a command that cannot be run
# The engine ends each command with this and a path. That file is outside the wall, and not needed.
REPORT_OF_FOLDER = " && pwd -P >| "


def main(wall: str, policy_path: str, line: str) -> None:
    from wall import keeper
    from wall.policy import Policy

    back_end = __import__(f"wall.{wall}", fromlist=["start"])
    policy = Policy.read_from(policy_path)
    command = ["bash", "--norc", "--noprofile", "-c", line.rpartition(REPORT_OF_FOLDER)[0] or line]
    keeper.run(policy, lambda: back_end.start(policy, command))


if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))
    try:
        main(*sys.argv[1:])
    except OSError as error:
        os.write(2, os.fsencode(f"The command was not run, as it could not be confined: {error}\n"))
        os._exit(CANNOT_CONFINE)
