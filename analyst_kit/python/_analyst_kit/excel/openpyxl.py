"""Checks for formulas with no value when openpyxl is asked for values, as it is by pandas."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from .formulas import caution_about_formulas


def apply(openpyxl: ModuleType) -> None:
    reader = openpyxl.reader.excel.ExcelReader
    native_init = reader.__init__

    def init(self: Any, *arguments: Any, **options: Any) -> None:
        native_init(self, *arguments, **options)
        if self.data_only:
            caution_about_formulas(self.archive)

    reader.__init__ = init
