import functools
import uuid
from collections import Counter

import pytest
from hypothesis import settings

import translator
from service import WALLS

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
    "ANALYST_MAX_CONCURRENCY": 3,  # a full pool clears an engine for a new conversation, which is cheaper than a start
    "ANALYST_QUEUE_SECONDS": 60,
    "ANALYST_MAX_UPLOAD_BYTES": 1_000_000,
    "CLAUDE_CODE_MAX_RETRIES": RETRIES,
}

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A lab is gone when its test ends, so a failure carries the evidence with it."""
    report = yield
    if report.failed and report.when == "call":
        for lab in (item.funcargs[name] for name in ("lab", "shared_lab") if name in item.funcargs):
            report.sections += lab.evidence().items()
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` tries the launcher behind each wall, and the service behind Landlock, as in Docker."""
    for item in items:
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        if item.path.parent.name == "live" and chosen.get("wall", chosen.get("wall_or_none")) in ("bubblewrap", "off"):
            item.add_marker("extended")


def pytest_terminal_summary(terminalreporter):
    """A run that passes with no wall or no PostgreSQL must not look like a whole one."""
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
    """For a test that needs a service of its own."""
    yield from checked_lab(fork)


@pytest.fixture(scope="session")
def shared_lab(fork):
    yield from checked_lab(fork)


@pytest.fixture(scope="session")
def server(shared_lab):
    """One service for the tests that leave it as they found it. It has a wall wherever one stands."""
    return shared_lab.start(**SHARED, ANALYST_WARM_ENGINES=1, ANALYST_SANDBOX="off" if why_not(*WALLS) else "auto")


@pytest.fixture(scope="session")
def replica(shared_lab):
    """A second service on the same conversations as `server`. It keeps no engine."""
    return shared_lab.start(**SHARED, ANALYST_WARM_ENGINES=0, ANALYST_SANDBOX="off")


@pytest.fixture(params=["server", "replica"], ids=["warm", "cold"])
def warm_or_cold(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def start(lab):
    """Starts a service with no warm engine, wall or catalogue, unless asked. Tests signal by files in its workspace."""
    return lambda *flags, **options: lab.start(*flags, **QUICK | options)


@functools.cache
def why_not(*walls):
    """None if one of them stands here."""
    try:
        translator.Wall.first_that_stands(walls, translator.Bounds(PROJECT / "workspace"))
    except translator.NoWall as reason:
        return str(reason)
    return None


def need(*walls):
    if reason := why_not(*walls):
        pytest.skip(reason)


@pytest.fixture
def any_wall():
    need(*WALLS)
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
def wall(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["bubblewrap", "landlock", "off"])
def wall_or_none(request):
    return "off" if request.param == "off" else request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def mounts(tmp_path_factory):
    if not in_private_mounts(f"mount -t tmpfs none {tmp_path_factory.mktemp('mount')}"):
        pytest.skip("this user may not mount a disk")


@pytest.fixture
def folder(shared_lab):
    """A new folder in the shared workspace."""
    path = shared_lab.workspace / uuid.uuid4().hex
    path.mkdir()
    return path


@pytest.fixture
def anyio_backend():
    return "asyncio"
