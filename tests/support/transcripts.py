"""Stored conversations from the fixtures.

Each is the engine's own file, with /lab for the lab's folder, and without its copy of the tools' descriptions.
From format 3, a folder beside it has the record of each turn, and the receipts of answered approvals.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from datetime import UTC, datetime

import claude_agent_sdk as sdk

from tests.support.offline import PROJECT


def plant(root, fixture="format1.jsonl", at=None):
    """Copy a fixture into the lab at `root` as a conversation with a new id, and return its transcript's path.

    If `at` is given, every timestamp in the transcript is set to it.
    """
    source = PROJECT / "tests/fixtures" / fixture
    original = source.read_bytes()
    old_id = json.loads(original.partition(b"\n")[0])["sessionId"]
    session_id = str(uuid.uuid4())

    def moved(content):
        return content.decode().replace("/lab/", f"{root}/").replace(old_id, session_id)

    text = moved(original)
    if at:
        text = re.sub(r'(?<="timestamp":")[^"]+', datetime.fromtimestamp(at, UTC).isoformat(), text)
    path = root / "home/.claude/projects" / sdk.project_key_for_directory(root / "workspace") / f"{session_id}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    if at:
        os.utime(path, (at, at))
    if (beside := source.with_suffix("")).is_dir():
        if (beside / "receipts").is_dir():
            shutil.copytree(beside / "receipts", path.with_suffix(""))
        for turn in (beside / "turns").iterdir():
            head, *events = map(json.loads, moved(turn.read_bytes()).splitlines())
            head["transcript_size"] = len(moved(original[: head["transcript_size"]]).encode())
            plant_turn(root, f"{session_id}/{turn.name}", head, events)
    return path


def plant_turn(root, name, head, events):
    workspace = hashlib.sha256(bytes(root / "workspace")).hexdigest()[:16]
    record = root / "home/.claude/analyst-stream" / workspace
    (record / name).parent.mkdir(parents=True, exist_ok=True)
    (record / name).write_text("".join(f"{json.dumps(line)}\n" for line in (head, *events)))
    if head["key"]:
        (record / "keys").mkdir(exist_ok=True)
        (record / "keys" / head["key"]).hardlink_to(record / name)
