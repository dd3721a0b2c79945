"""Opens a workbook, and gives each sheet's filled rows by a library that has the memory for it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile, is_zipfile

from python_calamine import CalamineError, CalamineWorkbook, PasswordError, SheetVisibleEnum

from .grid import Row
from .wording import Unreadable
from .xlsx_cautions import MAIN_PART, Package, Survey, Unread, column_of

MOST_CELLS = 10_000_000  # calamine holds a sheet's whole rectangle, at 32 bytes a cell
OFFICE_CONTAINER = b"\xd0\xcf\x11\xe0"  # that of an .xls, and of any encrypted workbook


class Sheet(NamedTuple):
    name: str
    is_hidden: bool
    rows: Iterator[Row]  # from column A
    is_countable: bool
    cautions: list[str]


class Book(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._calamine = self.enter_context(opened(path))
        self.names = self._calamine.sheet_names
        archive = self.enter_context(ZipFile(path)) if is_zipfile(path) else None
        self._package = Package(archive) if archive and MAIN_PART in archive.namelist() else None
        self.has_cautions = bool(self._package)

    def sheets(self) -> Iterator[Sheet]:
        for each in self._calamine.sheets_metadata:
            survey = self._package.survey(each.name) if self._package else None
            is_hidden = each.visible != SheetVisibleEnum.Visible
            rows = self._streamed(each.name) if is_large(survey) else self._held(each.name)
            if survey:
                cautions = survey.cautions()
                yield Sheet(
                    each.name, is_hidden, filled(rows, survey.unread), survey.is_whole, cautions
                )
            else:
                yield Sheet(each.name, is_hidden, filled(rows, {}), True, [])

    def _held(self, name: str) -> Iterator[Sequence[object]]:
        sheet = self._calamine.get_sheet_by_name(name)
        if sheet.start:
            margin = [""] * sheet.start[1]
            yield from ([*margin, *cells] for cells in sheet.iter_rows())

    def _streamed(self, name: str) -> Iterator[Sequence[object]]:
        sheet = self._openpyxl[name]
        sheet.reset_dimensions()  # a false size would hide cells, and a true one pad every row
        yield from (["" if cell is None else cell for cell in cells] for cells in sheet.values)

    @cached_property
    def _openpyxl(self) -> Any:
        import openpyxl  # type: ignore[import-untyped]  # slow to import, and seldom needed

        file = self.enter_context(self._path.open("rb"))
        return openpyxl.load_workbook(file, read_only=True, data_only=True)


def opened(path: Path) -> CalamineWorkbook:
    with path.open("rb") as file:
        is_container = file.read(len(OFFICE_CONTAINER)) == OFFICE_CONTAINER
        file.seek(0)
        try:
            return CalamineWorkbook.from_filelike(file)  # given a path, it believes the extension
        except CalamineError as error:
            if isinstance(error, PasswordError) or is_container:
                raise Unreadable("it has a password, or is damaged") from error
            raise


def is_large(survey: Survey | None) -> bool:
    """One stray cell far down or far to the right is enough."""
    if not survey or not survey.columns:
        return False
    width = max(map(column_of, survey.columns)) + 1
    return not survey.is_whole or survey.rows * width > MOST_CELLS


def filled(rows: Iterable[Sequence[object]], unread: dict[int, dict[int, Unread]]) -> Iterator[Row]:
    """Unread cells count as filled, and may lie beyond the last row or column with a value."""
    numbered = zip_longest(rows, range(max(unread, default=0)), fillvalue=())
    for number, (cells, _) in enumerate(numbered, 1):
        if number in unread:
            by_column = dict(enumerate(cells)) | unread[number]
            cells = [by_column.get(column, "") for column in range(max(by_column) + 1)]
        if any(cell != "" and str(cell).strip() for cell in cells):
            yield Row(number, cells)
