"""Each module keeps to its own libraries, and neither imports the kit."""

import ast
import sys

import pytest

from tests.support.offline import PROJECT


def imports_of(name):
    nodes = ast.walk(ast.parse((PROJECT / name).read_text()))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def packages_in(node):
    names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize(
    ("name", "allowed"),
    [("service.py", {"sse_starlette", "starlette", "translator", "uvicorn"}), ("translator.py", {"claude_agent_sdk"})],
)
def test_what_a_module_imports(name, allowed):
    assert set().union(*map(packages_in, imports_of(name))) - sys.stdlib_module_names == allowed


def test_the_seam_is_one_import_of_names():
    (seam,) = [node for node in imports_of("service.py") if "translator" in packages_in(node)]
    assert isinstance(seam, ast.ImportFrom)


def test_the_top_level_is_the_two_modules():
    assert sorted(path.name for path in PROJECT.glob("*.py")) == ["service.py", "translator.py"]
