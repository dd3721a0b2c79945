"""Runs the service with some of its names replaced. A name that does not exist stops the start.

A patch maps a dotted name to a value, or to the name of a function here, which is given the real thing.
"""

import asyncio
import itertools
import os
import pkgutil
import resource
import signal
import sys
from unittest import mock

import psutil
import uvicorn

import service


def serve(patch):
    for name, value in patch.items():
        real = pkgutil.resolve_name(name)
        mock.patch(name, globals()[value](real) if isinstance(value, str) else value).start()
    service.main()


def always_true(_):
    return lambda *_: True


def enlarged(text):
    return text * 50_000


def killing_the_engine(get_server_info):
    async def die(client):
        os.kill((await get_server_info(client))["pid"], signal.SIGKILL)
        await client.interrupt()

    return die


def broken_while_flagged(engine_options):
    """No engine starts while the service's folder has a file named `broken`."""

    def options(*arguments):
        made = engine_options(*arguments)
        made.extra_args |= {"no-such-flag": None} if os.path.exists("broken") else {}
        return made

    return options


def leaving_quietly(engine_options):
    """Each engine exits with status 0 before it has answered, as one does that gets Ctrl-C as it starts."""

    def options(*arguments):
        made = engine_options(*arguments)
        made.extra_args |= {"version": None}
        return made

    return options


def timing_out_at_the_word_stop(tell):
    def watch(turn, event):
        tell(turn, event)
        if event.get("text") == "stop ":
            asyncio.get_running_loop().call_soon(turn.stop, "timeout")

    return watch


def flagging_its_call(interrupt):
    """Leaves a file named `interrupted` in the service's folder."""

    async def flag(client):
        open("interrupted", "w").close()
        await interrupt(client)

    return flag


def timing_out_in_a_command(tell):
    """Time the turn out once its command has written made.txt, however long the machine takes."""

    def poll(turn):
        if os.path.exists("workspace/made.txt"):
            turn.stop("timeout")
        else:
            asyncio.get_running_loop().call_later(0.02, poll, turn)

    def watch(turn, event):
        tell(turn, event)
        if event["type"] == "tool_use_start":
            poll(turn)

    return watch


def timing_out_after_the_prompt(send):
    async def send_and_stop(engine, job, translation):
        await send(engine, job, translation)
        job.emit.__self__.stop("timeout")

    return send_and_stop


def counting_engines(connect):
    """Add the number of engines to the file `engines` at each start, which is the only time that it rises."""

    async def count(client):
        await connect(client)
        with open("engines", "a") as file:
            print(len(psutil.Process().children()), file=file)

    return count


def slowly(scan):
    async def wait_first(*arguments, **options):
        await asyncio.sleep(0.3)
        return await scan(*arguments, **options)

    return wait_first


def frozen_at_birth(connect):
    async def freeze(client):
        connecting = asyncio.ensure_future(connect(client))
        while not (engines := [each for each in psutil.Process().children() if each.name() == "claude"]):
            await asyncio.sleep(0.001)
        engines[0].suspend()
        await connecting

    return freeze


def waiting_for_a_flag(start):
    """Leaves a file named `starting` in the service's folder, and waits for one named `go`."""

    async def wait_first(process):
        open("starting", "w").close()
        while not os.path.exists("go"):
            await asyncio.sleep(0.01)
        await start(process)

    return wait_first


def never_returning(query):
    """Leaves a file named `sent` in the service's folder."""

    async def send_and_wait(*arguments):
        await query(*arguments)
        open("sent", "w").close()
        await asyncio.Event().wait()

    return send_and_wait


def freezing_the_server(send):
    """Only once, so that a server which asks again fails its test and does not hang it."""
    sends = itertools.count()

    async def send_and_freeze(*arguments):
        await send(*arguments)
        if next(sends) == 0:
            os.kill(os.getpid(), signal.SIGSTOP)

    return send_and_freeze


def by_uvicorns_command(_):
    return lambda: uvicorn.main(["service:app", *sys.argv[1:]])


def heeding_sighup(main):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    return main


def under_nohup(main):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return main


def with_200_descriptors(main):
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    return main
