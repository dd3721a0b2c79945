"""Load for locust: each user asks, reads the whole stream, pauses to think, and usually follows up.

Against a real model every turn costs money. `make load` runs this against the offline model.
"""

import json
import random
import time

import requests
from locust import User, events, task

SAMPLE_QUESTIONS = ["Which store did best in March?", "Which category sells best on weekends?"]
FOLLOW_UP_SHARE = 0.75


@events.init_command_line_parser.add_listener
def add_options(parser):
    parser.add_argument("--token", env_var="ANALYST_TOKEN", default="", is_secret=True, help="the bearer token")
    parser.add_argument("--question", action="append", help="ask this in place of the samples; may be repeated")
    parser.add_argument("--think", type=float, default=5, help="the mean pause between a user's turns, in seconds")


class TurnFailed(Exception):
    pass


class Asker(User):
    def wait_time(self):
        return self.environment.parsed_options.think * random.uniform(0.5, 1.5)

    def on_start(self):
        options = self.environment.parsed_options
        self.questions = options.question or SAMPLE_QUESTIONS
        self.headers = {"Authorization": f"Bearer {options.token}"} if options.token else {}
        self.session_id = None

    @task
    def ask(self):
        session_id = self.session_id if random.random() < FOLLOW_UP_SHARE else None
        self.kind, self.began, self.session_id = "follow-up" if session_id else "new", time.perf_counter(), None
        body = {"message": random.choice(self.questions), "session_id": session_id}
        url = f"{self.host.rstrip('/')}/chat"
        try:
            with requests.post(url, json=body, headers=self.headers, stream=True, timeout=60) as response:
                if response.status_code == 503:  # refusing when full is correct, so it is counted apart from failures
                    return self.report("refused (503)")
                if response.status_code != 200:
                    raise TurnFailed(f"HTTP {response.status_code}")
                self.session_id = self.read(response)
        except (TurnFailed, requests.RequestException) as failure:
            self.report("whole turn", failure)
        else:
            self.report("whole turn")

    def read(self, response):
        event, has_text = None, False
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: "):
                if event is None:
                    self.report("first event")
                event = json.loads(line[6:])
                if event["type"] == "text_delta" and not has_text:
                    has_text = True
                    self.report("first text")
        match event:
            case {"type": "complete", "session_id": session_id}:
                return session_id
            case {"type": "error", "code": code}:
                raise TurnFailed(code)
        raise TurnFailed("no ending")

    def report(self, name, failure=None):
        elapsed = (time.perf_counter() - self.began) * 1000
        self.environment.events.request.fire(
            request_type=self.kind, name=name, response_time=elapsed, response_length=0, exception=failure
        )
