"""Stored conversations from the fixtures.

Each is the engine's own file, with /lab for the lab's folder, and without its copy of the tools' descriptions.
"""

import json
import os
import re
import uuid
from datetime import UTC, datetime

import claude_agent_sdk as sdk

from tests.support.offline import PROJECT


def plant(root, fixture="format1.jsonl", at=None):
    """Store it for `root`/workspace under a new id, with every time in it set to `at` if that is given."""
    text, session_id = (PROJECT / "tests/fixtures" / fixture).read_text(), str(uuid.uuid4())
    text = text.replace("/lab/", f"{root}/").replace(json.loads(text.partition("\n")[0])["sessionId"], session_id)
    if at:
        text = re.sub(r'(?<="timestamp":")[^"]+', datetime.fromtimestamp(at, UTC).isoformat(), text)
    path = root / "home/.claude/projects" / sdk.project_key_for_directory(root / "workspace") / f"{session_id}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    if at:
        os.utime(path, (at, at))
    return path
