"""A workbook: each sheet's first and last rows as they stand. No row is taken for a header."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from string import ascii_uppercase

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from .wording import LONGEST_HEADER, LONGEST_ROW, cause, counted, listed, row

FIRST_ROWS = 8
LARGE_BYTES = 10_000_000  # calamine holds a whole sheet in memory, at some 20 times this
TYPE_NAMES = {"str": "text", "int": "number", "float": "number"}

NumberedRow = tuple[int, Sequence[object]]


def describe(path: Path, scratch: Path) -> Iterator[str]:
    if path.stat().st_size > LARGE_BYTES and path.suffix.lower() in (".xlsx", ".xlsm"):
        yield from describe_large(path)
        return
    # Given a path, calamine would believe its extension.
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        yield summary(book.sheet_names)
        for sheet in book.sheets_metadata:
            hidden = "" if sheet.visible == SheetVisibleEnum.Visible else " (hidden)"
            title = f"{sheet.name!r}{hidden}"
            try:
                yield from describe_sheet(title, book.get_sheet_by_name(sheet.name))
            except CalamineError as error:  # as for a stray cell a million rows down
                yield f"sheet {title} cannot be read: {cause(error)}"


def summary(names: list[str]) -> str:
    return f"workbook, {counted(len(names), 'sheet')}: {listed([repr(name) for name in names])}"


def describe_sheet(title: str, sheet: CalamineSheet) -> Iterator[str]:
    if sheet.start is None or sheet.end is None:
        yield f"sheet {title}: empty"
        return
    (top, left), (bottom, right) = sheet.start, sheet.end
    rows = filled(sheet.iter_rows())
    first = list(islice(rows, FIRST_ROWS))
    last = []
    count = len(first)
    types: defaultdict[int, Counter[type]] = defaultdict(Counter)
    for number, cells in rows:
        count += 1
        last = [(number, cells)]
        for column, cell in enumerate(cells, left):
            if cell != "":
                types[column][type(cell)] += 1

    area = f"{letters(left)}{top + 1}:{letters(right)}{bottom + 1}"
    yield f"sheet {title}: {area}, {counted(count, 'filled row')} with any title and header"
    yield from shown(first + last)
    if types:
        tallies = [f"{letters(column)} {tally(types[column])}" for column in sorted(types)]
        yield f"  below row {first[-1][0]}: {listed(tallies)}"


def describe_large(path: Path) -> Iterator[str]:
    import openpyxl  # type: ignore[import-untyped]  # slow to import, but it can stop early

    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        yield summary(book.sheetnames)
        for sheet in book.worksheets:
            hidden = "" if sheet.sheet_state == "visible" else " (hidden)"
            yield f"sheet {sheet.title!r}{hidden}: from column A, too large to count its rows"
            sheet.reset_dimensions()  # some writers give a false size, which would hide cells
            yield from shown(list(islice(filled(sheet.values), FIRST_ROWS)))


def filled(rows: Iterable[Sequence[object]]) -> Iterator[NumberedRow]:
    for number, cells in enumerate(rows, 1):
        if any(cell not in ("", None) for cell in cells):
            yield number, cells


def shown(rows: list[NumberedRow]) -> Iterator[str]:
    for number, cells in rows:
        # A header is all text, and is worth more room than data.
        is_all_text = all(isinstance(cell, str | None) for cell in cells)
        values = row(map(written, cells), LONGEST_HEADER if is_all_text else LONGEST_ROW)
        yield f"  {number}: {values.rstrip(' |')}"


def written(cell: object) -> str:
    """Text is quoted, so that a number that was stored as text shows."""
    if cell in ("", None):
        return ""
    return repr(cell) if isinstance(cell, str) else str(cell).removesuffix(".0")


def tally(types: Counter[type]) -> str:
    names: Counter[str] = Counter()
    for kind, count in types.items():
        names[TYPE_NAMES.get(kind.__name__, kind.__name__)] += count
    return " + ".join(f"{count:,} {name}" for name, count in names.most_common())


def letters(column: int) -> str:
    """A for 0, and AA for 26."""
    before, place = divmod(column, len(ascii_uppercase))
    return (letters(before - 1) if before else "") + ascii_uppercase[place]
