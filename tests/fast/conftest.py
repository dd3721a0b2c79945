import pytest


@pytest.fixture(autouse=True)
def config_dir(tmp_path_factory, monkeypatch):
    """Point CLAUDE_CONFIG_DIR at a temporary folder, so that no test writes to the user's own."""
    folder = tmp_path_factory.mktemp("config")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(folder))
    return folder
