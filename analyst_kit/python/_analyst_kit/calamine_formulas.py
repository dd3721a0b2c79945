"""Looks for formulas with no value when calamine opens a workbook, for pandas or for a script."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any
from zipfile import BadZipFile, ZipFile

from .formulas import caution


def apply(calamine: ModuleType) -> None:
    vars(calamine)["load_workbook"] = cautious(calamine.load_workbook)
    workbook = calamine.CalamineWorkbook
    for name in ("from_filelike", "from_object", "from_path"):
        setattr(workbook, name, staticmethod(cautious(getattr(workbook, name))))


def cautious(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def call(*arguments: Any, **options: Any) -> Any:
        workbook = load(*arguments, **options)
        source = [*arguments, *options.values()][0]
        with suppress(BadZipFile, OSError, AttributeError), ZipFile(source) as archive:
            caution(archive)
        return workbook

    return call
