"""python -IS launch.py SANDBOX POLICY COMMAND

SANDBOX is a back end's name, POLICY a file that policy.py describes, and COMMAND a line for bash.
"""

import os
import sys

CANNOT_CONFINE = 126  # a shell's status for a command that cannot be run
# The engine ends each command with this and a path, which is outside the sandbox and not needed.
REPORT_OF_FOLDER = " && pwd -P >| "


def main(sandbox: str, policy_path: str, line: str) -> None:
    from sandbox import database_channel, hard_links, keeper
    from sandbox.policy import Policy

    back_end = __import__(f"sandbox.{sandbox}", fromlist=["start"])
    database_channel.connect()
    policy = Policy.read_from(policy_path)
    command = ["bash", "--norc", "--noprofile", "-c", line.rpartition(REPORT_OF_FOLDER)[0] or line]
    command = hard_links.separating_first(policy, command)
    keeper.run(
        policy, lambda: back_end.start(policy, command), shares_dev_shm=sandbox == "landlock"
    )


if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))
    try:
        main(*sys.argv[1:])
    except OSError as error:
        os.write(2, os.fsencode(f"The command was not run, as it could not be confined: {error}\n"))
        os._exit(CANNOT_CONFINE)
