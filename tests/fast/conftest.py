import pytest


@pytest.fixture(autouse=True)
def config_dir(tmp_path_factory, monkeypatch):
    """So that no test writes to the real one."""
    folder = tmp_path_factory.mktemp("config")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(folder))
    return folder
