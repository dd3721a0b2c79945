"""python -I choose.py <REQUEST

Chooses the sandbox as the server starts. It prints JSON with the sandbox's `name`, its `back_end`,
and the entries that the `survey` adds to every policy. Or it fails, and says why.

REQUEST is JSON, with ANALYST_SANDBOX's `setting`, the `workspace`, the folders that the operator
has `opened`, the server's `import_path` and `config_dir`, and a `policy` to try.
"""

import compileall
import json
import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))

from sandbox import survey, trial

# Those of this system, the stronger first.
SANDBOXES = ("seatbelt",) if sys.platform == "darwin" else ("bubblewrap", "landlock")
SHELL = survey.KIT / "shell" / "bash"
MOVE_IT = "Move one of the two. A relative PYTHONPATH, such as lib, reaches commands only."
GO_WITHOUT = "To let commands do all that the server can, set ANALYST_SANDBOX=off."


def choose(
    setting: str,
    workspace: str,
    opened: list[str],
    import_path: list[str],
    config_dir: str,
    policy: str,
) -> dict[str, str]:
    if danger := survey.code_loaded_from(workspace, import_path, config_dir):
        sys.exit(f"{danger}, so what a command writes could run with no sandbox. {MOVE_IT}")
    entries = [f"read={path}\0" for path in survey.readable_paths()]
    entries += [f"hide={path}\0" for path in survey.closed_folders(opened)]
    names = SANDBOXES if setting in ("auto", "on") else (setting,)
    try:
        name, back_end = first_that_works(names, os.fsencode(policy + "".join(entries)))
    except trial.Failed as reason:
        sys.exit(f"ANALYST_SANDBOX is {setting}, but {reason}. {GO_WITHOUT}")
    return {"name": name, "back_end": back_end, "survey": "".join(entries)}


def first_that_works(names: tuple[str, ...], policy: bytes) -> tuple[str, str]:
    """Return the name and the back end of the first sandbox that passes its trial."""
    if not os.access(SHELL, os.X_OK):  # the engine would quietly take the plain shell
        raise trial.Failed(f"{SHELL} is not executable")
    reasons = []
    for name in names:
        try:
            return name, trial.working_back_end(name, policy)
        except trial.Failed as reason:
            reasons.append(f"{name} does not work here ({reason})")
    raise trial.Failed("; and ".join(reasons))


if __name__ == "__main__":
    # In the sandbox the kit is read-only, so each Python would compile it again.
    compileall.compile_dir(survey.KIT, quiet=2)
    print(json.dumps(choose(**json.load(sys.stdin))))
