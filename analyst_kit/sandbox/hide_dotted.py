"""python -IS hide_dotted.py SECRET... -- COMMAND...

Runs inside bubblewrap. It has Landlock hide the dotted files, since bubblewrap's own cover comes
off a file that is saved again, and then runs COMMAND.
"""

import os
import sys


def main(arguments: list[str]) -> None:
    from sandbox import landlock
    from sandbox.keeper import become

    divider = arguments.index("--")
    landlock.hide_only(arguments[:divider])
    become(arguments[divider + 1 :], os.environ)


if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))
    main(sys.argv[1:])
