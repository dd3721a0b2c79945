import functools
import gc
import uuid
from collections import Counter

import pytest
from hypothesis import settings

import translator

pytest.register_assert_rewrite("tests.support")

from tests.support.api_errors import RETRIES  # noqa: E402
from tests.support.api_rules import SCHEMA_FAULT  # noqa: E402
from tests.support.forkserver import forkserver  # noqa: E402
from tests.support.lab import in_private_mounts, open_lab  # noqa: E402
from tests.support.offline import PROJECT  # noqa: E402
from tests.support.postgres import postgres  # noqa: E402, F401

QUICK = {"ANALYST_WARM_ENGINES": 0, "ANALYST_SANDBOX": "off", "ANALYST_CATALOGUE": "false", "ANALYST_WRITABLE": "."}
SHARED = {
    "ANALYST_CATALOGUE": "false",
    "ANALYST_WRITABLE": ".",
    "ANALYST_MAX_CONCURRENCY": 3,  # a small pool soon fills, and then reuses engines, which is cheaper than a start
    "ANALYST_QUEUE_SECONDS": 60,
    "ANALYST_MAX_UPLOAD_BYTES": 1_000_000,
    "CLAUDE_CODE_MAX_RETRIES": RETRIES,
}

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Attach the servers' logs and the last model request to a failure, since a lab is deleted after its test."""
    report = yield
    if report.failed and report.when == "call":
        for lab in (item.funcargs[name] for name in ("lab", "shared_lab") if name in item.funcargs):
            report.sections += lab.evidence().items()
    return report


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the imported modules, which every worker would otherwise scan often."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as `extended` the live cases that use bubblewrap by name, or no sandbox.

    That leaves `make test` with Landlock, which Docker uses, and with the default sandbox of the `server` fixture.
    """
    for item in items:
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        if item.path.parent.name == "live" and chosen.get("sandbox", chosen.get("sandbox_or_none")) in (
            "bubblewrap",
            "off",
        ):
            item.add_marker("extended")


def pytest_terminal_summary(terminalreporter):
    """List the reasons for skipped tests, so that a run with no sandbox or no PostgreSQL does not look complete."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    if reasons:
        terminalreporter.section("NOT TESTED on this machine", yellow=True, bold=True)
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:4} {reason.removeprefix('Skipped: ')}", yellow=True)


@pytest.fixture(scope="session")
def fork():
    with forkserver() as fork:
        yield fork


def checked_lab(fork):
    with open_lab(fork) as lab:
        yield lab
        lab.close()
        for server in lab.servers:
            assert server.has_planted_bug or "Traceback" not in server.log(), server.log()
        refusals = lab.model.call("GET", "/refusals").json()
        assert [each for each in refusals if not SCHEMA_FAULT.match(each)] == [], "the real API would refuse these"


@pytest.fixture
def lab(fork):
    """Yield a new lab, for a test that needs a service of its own."""
    yield from checked_lab(fork)


@pytest.fixture(scope="session")
def shared_lab(fork):
    yield from checked_lab(fork)


@pytest.fixture(scope="session")
def server(shared_lab):
    """Start the service that tests share and must leave as they found it. It has a sandbox if one works here."""
    return shared_lab.start(**SHARED, ANALYST_WARM_ENGINES=1, ANALYST_SANDBOX="off" if why_not("auto") else "auto")


@pytest.fixture(scope="session")
def replica(shared_lab):
    """Start a second shared service, with the same conversations as `server` and no warm engine."""
    return shared_lab.start(**SHARED, ANALYST_WARM_ENGINES=0, ANALYST_SANDBOX="off")


@pytest.fixture(params=["server", "replica"], ids=["warm", "cold"])
def warm_or_cold(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def start(lab):
    """Return a function that starts a service in `lab`, by default with no warm engine, sandbox or catalogue.

    The whole workspace is writable, because tests and their commands signal to each other through files there.
    """
    return lambda *flags, **options: lab.start(*flags, **QUICK | options)


@functools.cache
def why_not(setting):
    """Return why the service would not start with that ANALYST_SANDBOX, or None if it would."""
    try:
        translator.Sandbox.choose(setting, translator.Bounds(PROJECT / "workspace"))
    except ValueError as reason:
        return str(reason)
    return None


def need(setting):
    if reason := why_not(setting):
        pytest.skip(reason)


@pytest.fixture
def any_sandbox():
    need("auto")
    return "auto"


@pytest.fixture
def bubblewrap():
    need("bubblewrap")
    return "bubblewrap"


@pytest.fixture
def landlock():
    need("landlock")
    return "landlock"


@pytest.fixture(params=["bubblewrap", "landlock"])
def sandbox(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["bubblewrap", "landlock", "off"])
def sandbox_or_none(request):
    return "off" if request.param == "off" else request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def mounts(tmp_path_factory):
    if not in_private_mounts(f"mount -t tmpfs none {tmp_path_factory.mktemp('mount')}"):
        pytest.skip("this user may not mount a disk")


@pytest.fixture
def folder(shared_lab):
    """Create an empty folder in the shared workspace."""
    path = shared_lab.workspace / uuid.uuid4().hex
    path.mkdir()
    return path


@pytest.fixture
def anyio_backend():
    return "asyncio"
