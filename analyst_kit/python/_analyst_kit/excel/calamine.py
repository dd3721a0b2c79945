"""Checks for formulas with no value when calamine opens a workbook, for pandas or a script."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import wraps
from types import ModuleType
from typing import Any
from zipfile import BadZipFile, ZipFile

from .formulas import caution_about_formulas, caution_about_sheets
from .xls import CONTAINER, xls_sheets_without_values


def apply(calamine: ModuleType) -> None:
    vars(calamine)["load_workbook"] = with_formula_check(calamine.load_workbook)
    workbook = calamine.CalamineWorkbook
    for name in ("from_filelike", "from_object", "from_path"):
        setattr(workbook, name, staticmethod(with_formula_check(getattr(workbook, name))))


def with_formula_check(load: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that opens a workbook, so that it cautions about formulas with no value."""

    @wraps(load)
    def call(*arguments: Any, **options: Any) -> Any:
        workbook = load(*arguments, **options)
        source = [*arguments, *options.values()][0]
        with suppress(BadZipFile, OSError, AttributeError, IndexError), opened(source) as file:
            check_formulas(file, workbook.sheet_names)
        return workbook

    return call


def opened(source: Any) -> AbstractContextManager[Any]:
    """Open a path. A file that the script has opened is returned as it is, and is left open."""
    return open(source, "rb") if isinstance(source, (str, os.PathLike)) else nullcontext(source)


def check_formulas(file: Any, sheet_names: list[str]) -> None:
    """Print a caution if the workbook in an open file has formulas with no value."""
    file.seek(0)
    if file.read(len(CONTAINER)) == CONTAINER:
        sheets = xls_sheets_without_values(file.read(), sheet_names)
        caution_about_sheets(getattr(file, "name", None), sheets)
    else:
        with ZipFile(file) as archive:
            caution_about_formulas(archive)
