"""A stand-in for the Messages API on loopback, so that the real engine and tools run with no key.

A prompt made by `script` is answered step by step as it says. Any other goes to `tests.demo.answers`.
A step is one reply, and the next step follows the results of its tools. Its keys, all optional:

    thinking, text   streamed a word at a time      tools    [[name, input], ...]
    repeat           say the text this many times   pace     seconds before each word
    stamp            each word is its send time     recall   say every prompt in the conversation
    stop_reason      in place of the natural one     status   fail with this HTTP status
    says, details    the failure's message and more  headers  added to the failure
    cut              drop the line after N deltas   break    send an error event after N deltas
    piece            stream each tool's input JSON this many characters at a time
    fill             repeat the `content` of each tool's input this many times
    tries            [step, ...]: overrides for the first, second, ... request for this step
    count            a name, under which GET /counts gives the number of requests for this step

$OUT in a script is the folder that the model was last told of. As on the real API, thinking has its text only if
that is asked for, and Bedrock's route takes only a mapped model name (and then denies access).
A request that breaks one of `api_rules` is refused, and GET /refusals gives the message of every such refusal.

GET /heard/TAG gives the tags of all prompts in the latest request that ended on that one.
GET /requests gives the latest 50 request bodies, and GET /requests/last gives only the last one.
POST /scripts takes {words: steps} for prompts that cannot carry a script.
Standard library only: it also runs inside the image.
"""

import json
import re
import sys
import time
import uuid
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.demo import answers
from tests.support import api_rules

MARK = "#script "
USAGE = {"input_tokens": 800, "output_tokens": 40}
CALL_COST = 0.001  # what the engine bills for USAGE on the default model
SIGNATURE = "c2NyaXB0ZWQ="
ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
ENGINE_NOTE = re.compile(
    r"\s*(<system-reminder>|<local-command|<command-name>|\[Request interrupted|\[structured-output|\[Your previous"
    r"|Continue from where|This session is being continued)"
)
TOO_LONG = {"status": 400, "says": "prompt is too long: 205000 tokens > 200000 maximum"}  # sets off compaction
SPEND_LIMIT = {"status": 429, "says": "Usage is paused.", "details": {"error_code": "enforced_spend_limit_reached"}}


def script(*steps, text="A question."):
    return f"{text} {MARK}{json.dumps(steps)} {uuid.uuid4().hex[:8]}"


def tag_of(prompt):
    """Return the random tag with which `script` ends each prompt."""
    return prompt.strip()[-8:]


def tool(name, **arguments):
    return {"tools": [[name, arguments]]}


def bash(command):
    return tool("Bash", command=command)


def gate(name):
    """Return a step whose command waits until that file exists. Start the name with a dot to keep it out of `files`."""
    return bash(f"until [ -e {name} ]; do sleep 0.02; done")


def model_calls(lab):
    """Return how many requests the model has had for each step, by the name in the step's `count`."""
    return Counter(lab.model.call("GET", "/counts").json())


def read_conversation(request):
    prompts, results, note = [], [], ""
    for content in (message["content"] for message in request["messages"] if message["role"] == "user"):
        blocks = api_rules.blocks_in(content)
        if returned := [block for block in blocks if block["type"] == "tool_result"]:
            results.append(returned)
        for text in (block["text"] for block in blocks if block["type"] == "text"):
            if text.startswith("<system-reminder>Your folder"):
                note = text
            elif not ENGINE_NOTE.match(text) and "Resume directly" not in text:
                prompts.append(text.removesuffix("\n"))  # the engine adds a newline between blocks
                results = []
    return answers.Conversation(prompts or [""], results, note, [each["name"] for each in request.get("tools", [])])


class Model(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", port), Exchange)
        self.requests = deque(maxlen=50)
        self.refusals = []
        self.tries = Counter()
        self.counted = []
        self.heard = {}
        self.scripts = {}

    def step_for(self, request):
        conversation = read_conversation(request)
        prompts, results, prompt = conversation.prompts, conversation.results, conversation.prompts[-1]
        if MARK in prompt:
            self.heard[tag_of(prompt)] = list(map(tag_of, prompts))
            steps, _ = json.JSONDecoder().raw_decode(prompt.rpartition(MARK)[2].replace("$OUT", conversation.folder))
        elif "<summary>" in prompt:
            return {"text": "<summary>Earlier questions.</summary>"}
        elif (steps := next((steps for words, steps in self.scripts.items() if words in prompt), None)) is None:
            return answers.reply(conversation)
        step = steps[len(results)] if len(results) < len(steps) else {"text": "Done."}
        if name := step.get("count"):
            self.counted.append(name)
        if tries := step.get("tries"):
            tried = self.tries[prompt, len(results)]
            self.tries[prompt, len(results)] += 1
            step = step | (tries[tried] if tried < len(tries) else {})
        if step.get("recall"):
            step = step | {"text": " | ".join(each.partition(MARK)[0].strip() for each in prompts)}
        return step

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # engines hang up when they are interrupted
            super().handle_error(request, client_address)


def message_for(step, request):
    content = []
    if "thinking" in step:
        shown = request["thinking"].get("display") == "summarized"
        content.append({"type": "thinking", "thinking": step["thinking"] * shown, "signature": SIGNATURE})
    if "text" in step:
        content.append({"type": "text", "text": step["text"] * step.get("repeat", 1)})
    for name, arguments in step.get("tools", []):
        if "fill" in step and "content" in arguments:
            arguments = arguments | {"content": arguments["content"] * step["fill"]}
        content.append({"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:8]}", "name": name, "input": arguments})
    stop_reason = step.get("stop_reason", "tool_use" if "tools" in step else "end_turn")
    head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": request["model"]}
    return head | {"content": content, "stop_reason": stop_reason, "usage": USAGE}


def in_deltas(block, piece):
    """Split a content block into the empty block that starts its stream and the deltas that fill it."""
    kind = block["type"]
    if kind == "tool_use":
        whole = json.dumps(block["input"])
        size = piece or len(whole)
        pieces = (whole[start : start + size] for start in range(0, len(whole), size))
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": each} for each in pieces]
    deltas = [{"type": f"{kind}_delta", kind: word} for word in re.findall(r"\s*\S+\s*|\s+", block[kind])]
    if kind == "thinking":  # the engine takes a signature only from its delta
        signed = {"type": "signature_delta", "signature": block["signature"]}
        return block | {"thinking": "", "signature": ""}, [*deltas, signed]
    return block | {"text": ""}, deltas


def stream_of(message, piece=None):
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        empty, deltas = in_deltas(block, piece)
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": message["stop_reason"]}
    if message["stop_reason"] == "refusal":
        stop["stop_details"] = {"type": "refusal", "category": "cyber", "explanation": "Scripted."}
    yield {"type": "message_delta", "delta": stop, "usage": USAGE}
    yield {"type": "message_stop"}


def error_body(status, words=None, details=None):
    kind = ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": words or "scripted failure", "details": details}}


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.path == "/counts":
            return self.answer(200, Counter(list(self.server.counted)))
        if self.path.startswith("/heard/"):
            return self.answer(200, self.server.heard.get(self.path.removeprefix("/heard/"), []))
        if self.path == "/requests/last":
            return self.answer(200, json.loads(self.server.requests[-1]) if self.server.requests else None)
        if self.path == "/refusals":
            return self.answer(200, list(self.server.refusals))
        self.answer(200, [json.loads(raw) for raw in list(self.server.requests)] if self.path == "/requests" else {})

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/scripts":
            self.server.scripts = json.loads(raw)
            return self.answer(200, {})
        if bedrock := re.match("/model/([^/]+)/invoke", self.path):
            self.server.requests.append(json.dumps(json.loads(raw) | {"model": bedrock[1]}))
            return self.answer(403 if "anthropic." in bedrock[1] else 400, {"message": "Not for this account."})
        if self.path.partition("?")[0] != "/v1/messages":
            return self.answer(404, error_body(404))
        self.server.requests.append(raw)
        if refusal := api_rules.refusal_of(raw):
            self.server.refusals.append(refusal.message)
            return self.answer(refusal.status, error_body(refusal.status, refusal.message))
        request = json.loads(raw)
        step = self.server.step_for(request)
        if status := step.get("status"):
            self.answer(status, error_body(status, step.get("says"), step.get("details")), step.get("headers"))
        elif request.get("stream"):
            self.stream(message_for(step, request), step)
        else:
            self.answer(200, message_for(step, request))

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def answer(self, status, body, headers=None):
        payload = json.dumps(body).encode()
        self.begin(status, {"content-type": "application/json", "content-length": len(payload), **(headers or {})})
        self.wfile.write(payload)

    def stream(self, message, step):
        self.begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        deltas = 0
        for event in stream_of(message, step.get("piece")):
            if event["type"] == "content_block_delta" and event["delta"]["type"] != "signature_delta":
                if deltas == step.get("cut"):
                    time.sleep(0.15)  # for the engine to read what came before
                    raise ConnectionAbortedError
                if deltas == step.get("break"):
                    self.send_event(error_body(529))
                    break
                deltas += 1
                if "pace" in step:
                    time.sleep(step["pace"])
                if step.get("stamp"):
                    event["delta"]["text"] = f"{time.time():.6f} "
            self.send_event(event)
        self.send_chunk(b"")

    def send_event(self, event):
        self.send_chunk(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def send_chunk(self, data):
        self.wfile.write(f"{len(data):x}\r\n".encode() + data + b"\r\n")


if __name__ == "__main__":
    with Model(int(sys.argv[1]) if sys.argv[1:] else 0) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
