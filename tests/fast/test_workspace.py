"""The workspace on a bare folder."""

import errno
from pathlib import Path

import pytest

from service import Workspace, refusing


def test_the_servers_own_fault_is_not_blamed_on_the_path():
    with pytest.raises(OSError, match="Too many"), refusing("not_found", "No such file."):
        raise OSError(errno.EMFILE, "Too many open files")


def test_a_link_planted_after_the_check_is_not_followed(tmp_path):
    workspace = Workspace(tmp_path)
    path = workspace.locate("late/file")
    (tmp_path / "late").symlink_to(tmp_path.parent)
    with pytest.raises(OSError, match="late") as caught, workspace.opened(path.parent):
        pass
    assert path == Path("late/file") and caught.value.errno in (errno.ENOTDIR, errno.ELOOP)
