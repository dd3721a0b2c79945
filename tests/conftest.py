import uuid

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
    """One service for the tests that leave it as they found it."""
    limits = {"ANALYST_MAX_CONCURRENCY": 6, "CLAUDE_CODE_MAX_RETRIES": RETRIES, "ANALYST_MAX_UPLOAD_BYTES": 1_000_000}
    return shared_lab.start(ANALYST_WARM_ENGINES=2, ANALYST_WRITABLE=".", **limits)


@pytest.fixture
def start(lab):
    """Starts a service with one warm engine and no wall, which is quicker. Tests signal by files in its workspace."""
    quick = {"ANALYST_WARM_ENGINES": 1, "ANALYST_SANDBOX": "off", "ANALYST_WRITABLE": "."}
    return lambda **options: lab.start(**quick | options)


def standing(name):
    try:
        return translator.Wall.first_that_stands([name], translator.Bounds(PROJECT / "workspace")).name
    except translator.NoWall as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def bubblewrap():
    return standing("bubblewrap")


@pytest.fixture(scope="session")
def landlock():
    return standing("landlock")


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
