"""A strict HTTP client for the service: light enough for benchmarks, and able to hang up at any moment."""

import http.client
import json
import socket
from contextlib import suppress

from tests.support.grammar import History, Story


class Exchange:
    """One HTTP request, sent at once. Its response is read only when a method asks for it."""

    def __init__(self, port, method, path, body=None, headers=None):
        self.seen, self.ids = [], []
        self._numbered = path.endswith("/events")
        self._response = None
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        self._connection.connect()
        self.socket = self._connection.sock
        with suppress(BrokenPipeError, ConnectionResetError):  # a refusal can come before the body is sent
            self._connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})

    @property
    def response(self):
        self._response = self._response or self._connection.getresponse()
        return self._response

    def finish(self):
        """Read the whole of a response that is not a stream, and close the connection."""
        self.status, self.headers, self.body = self.response.status, self.response.headers, self.response.read()
        self.hang_up()
        return self

    def json(self):
        return json.loads(self.body)

    def refusal(self):
        error = self.json()
        assert set(error) == {"type", "code", "message"} and error["type"] == "error" and error["message"], error
        return self.status, error["code"]

    def events(self):
        assert self.response.status == 200, (self.response.status, self.response.read())
        assert self.response.headers.get_content_type() == "text/event-stream"
        assert self.response.headers["Cache-Control"] == "no-store, no-transform"
        while line := self.response.readline():
            if self._numbered and not line.startswith(b":"):
                assert line.startswith(b"id: "), line
                self.ids.append(line[4:-1].decode())
                line = self.response.readline()
            assert self.response.readline() == b"\n" and line.isascii() and b"\r" not in line, line
            if not line.startswith(b":"):
                assert line.startswith(b"data: "), line
                self.seen.append(json.loads(line[6:]))
                yield self.seen[-1]

    def until(self, kind):
        return next(event for event in self.events() if event["type"] == kind)

    def story(self):
        for _ in self.events():
            pass
        self.hang_up()
        return Story(self.seen)

    def hang_up(self):
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        if self._response:
            self._response.close()
        self._connection.close()


class Client:
    def __init__(self, port, headers=None):
        self.port, self.url, self.headers = port, f"http://127.0.0.1:{port}", headers or {}

    def send(self, method, path, body=None, headers=None):
        return Exchange(self.port, method, path, body, self.headers | (headers or {}))

    def call(self, method, path, body=None, headers=None):
        return self.send(method, path, body, headers).finish()

    def ask(self, message, key=None, **fields):
        return self.send("POST", "/chat", {"message": message, **fields}, key and {"Idempotency-Key": key})

    def yes(self, story, **fields):
        return self.ask(None, session_id=story.session_id, approve=story.approval["approval_id"], **fields)

    def rejoin(self, session_id, after=None):
        return self.send("GET", f"/sessions/{session_id}/events", headers=after and {"Last-Event-ID": after})

    def stop_turn(self, session_id):
        return self.call("POST", f"/sessions/{session_id}/stop")

    def sessions(self, query=""):
        return self.call("GET", f"/sessions{query}").json()["sessions"]

    def history(self, session_id):
        answer = self.call("GET", f"/sessions/{session_id}")
        assert answer.status == 200, answer.body
        return History(answer.json())

    def chat(self, message, **fields):
        return self.ask(message, **fields).story()

    def health(self):
        return self.call("GET", "/healthz").json()
