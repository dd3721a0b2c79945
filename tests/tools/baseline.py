"""What `make bench` compares with: the SDK's `query` behind one route, with no pool, sandbox or record."""

import json
import os

import claude_agent_sdk as sdk
from sse_starlette.sse import EventSourceResponse
from starlette.applications import Starlette
from starlette.routing import Route

from service import Settings


async def events_for(question):
    options = sdk.ClaudeAgentOptions(
        model=Settings.model,
        tools=list(Settings.tools),
        allowed_tools=list(Settings.tools),
        cwd=os.environ["ANALYST_WORKSPACE"],
        include_partial_messages=True,
    )
    async for message in sdk.query(prompt=question, options=options):
        match message:
            case sdk.StreamEvent(event={"delta": {"text": text}}):
                yield {"type": "text_delta", "text": text}
            case sdk.UserMessage(content=[sdk.ToolResultBlock(is_error=failed)]):
                yield {"type": "tool_result", "is_error": bool(failed)}
            case sdk.ResultMessage(is_error=failed):
                yield {"type": "error" if failed else "complete"}


async def chat(request):
    events = events_for((await request.json())["message"])
    frames = (json.dumps(event) async for event in events)
    return EventSourceResponse(frames, headers={"Cache-Control": "no-store, no-transform"}, sep="\n")


app = Starlette(routes=[Route("/chat", chat, methods=["POST"])])
