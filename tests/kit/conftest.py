import pytest

pytest.register_assert_rewrite("tests.kit.shell")

from tests.kit.shell import Shell  # noqa: E402


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)
