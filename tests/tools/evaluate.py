"""`make eval`: asks a deployment questions whose answers are known, and grades it. On a real model this costs money."""

import argparse
import os
import signal
import sys
import time
import uuid
from typing import NamedTuple

import httpx

from tests.tools.eval_cases import NOTES, cases, database_cases, database_check, uploads

MOST_FOR_ONE_USD = 0.25
NOTES_NAME = "ANALYST.md"
IN_THE_FOLDER = "Use only the tables in {folder}/."
IN_THE_DATABASE = "Use only the PostgreSQL database, and any file in {folder}/ that this question names."
FATAL = {"model_auth", "workspace_missing", "disk_full", "invalid"}  # every later question would fail too


class Grade(NamedTuple):
    verdict: str  # right, wrong, failed or skipped; of the sample database, found or absent
    answer: object = ""
    cost: float = 0.0
    seconds: float = 0.0
    session_id: str | None = None


def schema_for(case):
    """Return a case's output schema. Every answer may be null, so that no schema reveals the unanswerable case."""
    answer = {"type": [case.kind, "null"], "description": "null if the data cannot answer the question"}
    answer |= {"items": {"type": "string"}} if case.kind == "array" else {}
    return {"type": "object", "properties": {"answer": answer}, "required": ["answer"]}


def is_right(case, answer):
    def plain(value):
        return [plain(each) for each in value] if isinstance(value, list) else value.strip().casefold()

    if case.right is None or answer is None:
        return case.right is answer
    return abs(answer - case.right) <= case.tolerance if case.kind == "number" else plain(answer) == plain(case.right)


def ask(client, case, folder, budget, session_id):
    source = IN_THE_DATABASE if case.needs_database else IN_THE_FOLDER
    message = f"{case.question} {source.format(folder=folder)} Give numbers to two decimals."
    body = {"message": message, "session_id": session_id, "stream": False, "output_schema": schema_for(case)}
    began = time.monotonic()
    response = client.post("/chat", json=body | {"max_budget_usd": budget})
    if response.status_code == 422 and "ANALYST_MAX_BUDGET_USD" in response.text:  # the server's budget is lower
        response = client.post("/chat", json=body)
    ending = response.json()
    # A turn that began and reports no cost may have spent all that it was allowed.
    cost = ending.get("total_cost_usd", budget if "session_id" in ending else 0)
    figures = cost, time.monotonic() - began, ending.get("session_id")
    if ending.get("code") in FATAL:
        sys.exit(f"The server cannot be asked: {ending['message']}")
    if "output" not in ending:
        return Grade("failed", f"{ending.get('code')}: {ending.get('message')}", *figures)
    answer = ending["output"]["answer"]
    return Grade("right" if is_right(case, answer) else "wrong", answer, *figures)


def has_notes(client):
    listings = (client.get("/files", params={"prefix": letter}).raise_for_status() for letter in "Aa")
    return any(each["path"].lower() == NOTES_NAME.lower() for listing in listings for each in listing.json()["files"])


def remove_our_notes(client):
    """Delete ANALYST.md if it holds exactly `NOTES`, as it may after a run that was killed."""
    # A proxy that compresses the answer weakens its ETag, which If-Match then refuses.
    found = client.get(f"/files/{NOTES_NAME}", headers={"Accept-Encoding": "identity"})
    if found.is_success and found.content == NOTES:
        removed = client.delete(f"/files/{NOTES_NAME}", headers={"If-Match": found.headers["ETag"]})
        if not removed.is_success:
            print(f"This run's {NOTES_NAME} could not be removed: {removed.text[:300].strip()}", file=sys.stderr)


def ask_with_notes(client, case, folder, budget):
    """Upload `NOTES`, ask and grade one question, and remove them. Skip the case if the team has its own notes."""
    if has_notes(client):
        return Grade("skipped", f"the workspace has its own {NOTES_NAME}")
    try:
        upload = client.put(f"/files/{NOTES_NAME}", content=NOTES, headers={"If-None-Match": "*"})
        if not upload.is_success:
            return Grade("skipped", f"the upload of {NOTES_NAME} got {upload.status_code}")
        return ask(client, case, folder, budget, None)
    finally:
        remove_our_notes(client)


def examine(client, folder, budget):
    """Ask every question, and return each with its grade. No route tells of a database, so a question does."""
    grades, has_database = [], False
    everything = [*cases(), check := database_check(), *database_cases()]
    for number, case in enumerate(everything, 1):
        allowed = min(round(budget - sum(grade.cost for grade in grades), 6), MOST_FOR_ONE_USD)
        session_id = grades[-1].session_id if case.follows_up else None
        print(f"[{number}/{len(everything)}] {case.name}: ", end="", file=sys.stderr, flush=True)
        if allowed <= 0:
            grades.append(Grade("skipped", "no budget left"))
        elif case.follows_up and not session_id:
            grades.append(Grade("skipped", "nothing to follow"))
        elif case is check:
            grade = ask(client, case, folder, allowed, None)
            has_database = grade.verdict == "right"
            grades.append(grade._replace(verdict="found" if has_database else "absent"))
        elif case.needs_database and not has_database:
            grades.append(Grade("skipped", "no sample database was found"))
        elif case.needs_notes:
            grades.append(ask_with_notes(client, case, folder, allowed))
        else:
            grades.append(ask(client, case, folder, allowed, session_id))
        print(grades[-1].verdict, file=sys.stderr)
    return list(zip(everything, grades, strict=True))


def report(graded):
    def shown(value):
        return "null" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    print(f"\n{'Question':14}{'Verdict':9}{'USD':>7}{'Seconds':>9}  Answer")
    for case, grade in graded:
        missed = grade.verdict in ("wrong", "failed")
        wanted = f" (wanted {shown(case.right)}; conversation {grade.session_id})" if missed else ""
        print(f"{case.name:14}{grade.verdict:9}{grade.cost:7.4f}{grade.seconds:9.1f}  {shown(grade.answer)}{wanted}")
    # Not every deployment can be asked about notes or a database, and a score must mean the same on all.
    scored = [grade for case, grade in graded if not (case.needs_notes or case.needs_database)]
    right = sum(grade.verdict == "right" for grade in scored)
    cost, seconds = sum(grade.cost for _, grade in graded), sum(grade.seconds for _, grade in graded)
    print(
        f"\n{right} of {len(scored)} right, not counting the team's notes or the database; ${cost:.4f}, {seconds:.0f} s"
    )
    if any(grade.verdict == "found" for _, grade in graded):
        verdicts = [grade.verdict for case, grade in graded if case in database_cases()]
        print(f"{verdicts.count('right')} of {len(verdicts)} right from the database")
    return right


def main():
    parser = argparse.ArgumentParser(prog='make eval ARGS="…"', description=__doc__)
    parser.add_argument("--host", default="http://localhost:8000", help="the deployment (default: %(default)s)")
    parser.add_argument("--token", default=os.environ.get("ANALYST_TOKEN"), help="default: ANALYST_TOKEN")
    parser.add_argument("--budget", type=float, default=1.0, help="USD for the whole run (default: %(default)s)")
    parser.add_argument("--pass-mark", type=int, default=12, help="right answers needed (default: %(default)s)")
    flags = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the uploads are removed
    host, folder = flags.host if "://" in flags.host else f"http://{flags.host}", f"eval-{uuid.uuid4().hex[:8]}"
    headers = {"Authorization": f"Bearer {flags.token.strip()}"} if flags.token else {}
    try:
        with httpx.Client(base_url=host, headers=headers, timeout=httpx.Timeout(30, read=700)) as client:
            remove_our_notes(client)
            try:
                for name, content in uploads().items():
                    if not (response := client.put(f"/files/{folder}/{name}", content=content)).is_success:
                        sys.exit(f"The upload got {response.status_code}: {response.text[:300].strip()}")
                right = report(examine(client, folder, flags.budget))
            finally:
                client.delete(f"/files/{folder}", params={"recursive": "true"})
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        sys.exit(f"No usable answer from {host}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if right < flags.pass_mark:
        sys.exit(f"That is below the pass mark of {flags.pass_mark}.")


if __name__ == "__main__":
    main()
