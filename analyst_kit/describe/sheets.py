"""Opens a workbook, and reads each sheet's rows with calamine, or with openpyxl if it is large."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile, is_zipfile

from _analyst_kit.excel.xls import CONTAINER
from _analyst_kit.excel.xlsx import MAIN_PART
from python_calamine import CalamineError, CalamineWorkbook, PasswordError, SheetVisibleEnum

from .grid import Row
from .wording import Unreadable
from .xlsx_cautions import Scanner, SheetScan, UnreadableCell, column_index

MOST_CELLS = 10_000_000  # calamine holds a sheet's whole rectangle, at 32 bytes a cell
LARGEST_ID = 1e20


class Sheet(NamedTuple):
    name: str
    is_hidden: bool
    rows: Iterator[Row]  # from column A
    is_countable: bool
    cautions: list[str]


class Book(ExitStack):
    """An open workbook. Use it in a `with` block, which closes its files."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._calamine = self.enter_context(open_workbook(path))
        self.names = self._calamine.sheet_names
        archive = self.enter_context(ZipFile(path)) if is_zipfile(path) else None
        scanner = Scanner(archive) if archive and MAIN_PART in archive.namelist() else None
        self._scan = scanner and cache(scanner.scan)  # `describe` goes through the sheets twice
        self.has_cautions = bool(scanner)

    def sheets(self) -> Iterator[Sheet]:
        for each in self._calamine.sheets_metadata:
            scan = self._scan(each.name) if self._scan else None
            is_hidden = each.visible != SheetVisibleEnum.Visible
            read_rows = self._rows_by_openpyxl if is_large(scan) else self._rows_by_calamine
            rows = read_rows(each.name)
            if scan:
                filled = filled_rows(rows, scan.unreadable)
                yield Sheet(each.name, is_hidden, filled, scan.is_whole, scan.cautions())
            else:
                yield Sheet(each.name, is_hidden, filled_rows(rows, {}), True, [])

    def _rows_by_calamine(self, name: str) -> Iterator[Sequence[object]]:
        """Yield a sheet's rows from column A, quickly, with the whole sheet held in memory."""
        sheet = self._calamine.get_sheet_by_name(name)
        if sheet.start:
            margin = [""] * sheet.start[1]
            yield from ([*margin, *cells] for cells in sheet.iter_rows())

    def _rows_by_openpyxl(self, name: str) -> Iterator[Sequence[object]]:
        """Yield a sheet's rows one at a time, slowly but in little memory."""
        sheet = self._openpyxl[name]
        sheet.reset_dimensions()  # a wrong stored size hides cells, and a right one pads rows
        yield from (["" if cell is None else cell for cell in cells] for cells in sheet.values)

    @cached_property
    def _openpyxl(self) -> Any:
        import openpyxl  # type: ignore[import-untyped]  # slow to import, and seldom needed

        file = self.enter_context(self._path.open("rb"))
        return openpyxl.load_workbook(file, read_only=True, data_only=True)


def plain_value(cell: object) -> object:
    """Return a whole number as an `int`, as pandas does. A workbook stores it as a float."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < LARGEST_ID:
        return int(cell)
    return cell


def open_workbook(path: Path) -> CalamineWorkbook:
    with path.open("rb") as file:
        is_container = file.read(len(CONTAINER)) == CONTAINER
        file.seek(0)
        try:
            # With a path, the extension picks the format.
            return CalamineWorkbook.from_filelike(file)
        except CalamineError as error:
            if isinstance(error, PasswordError) or is_container:
                raise Unreadable("it has a password, or is damaged") from error
            raise


def is_large(scan: SheetScan | None) -> bool:
    """Return whether a sheet is too large for calamine, which holds every cell in memory.

    Empty cells count, so one stray value far down or far to the right is enough.
    """
    if not scan or not scan.columns:
        return False
    width = max(map(column_index, scan.columns)) + 1
    return not scan.is_whole or scan.rows * width > MOST_CELLS


def filled_rows(
    rows: Iterable[Sequence[object]], unreadable: dict[int, dict[int, UnreadableCell]]
) -> Iterator[Row]:
    """Yield a sheet's non-empty rows with their numbers, and a marker in each unreadable cell.

    An unreadable cell may lie beyond the last row or column that has a value.
    """
    numbered = zip_longest(rows, range(max(unreadable, default=0)), fillvalue=())
    for number, (cells, _) in enumerate(numbered, 1):
        if number in unreadable:
            by_column = dict(enumerate(cells)) | unreadable[number]
            cells = [by_column.get(column, "") for column in range(max(by_column) + 1)]
        if any(cell != "" and str(cell).strip() for cell in cells):
            yield Row(number, cells)
