"""Makes pandas write workbooks with openpyxl.

pandas would prefer XlsxWriter, whose sheets a script written for openpyxl cannot use.
"""

from types import ModuleType


def apply(pandas: ModuleType) -> None:
    pandas.set_option("io.excel.xlsx.writer", "openpyxl")
