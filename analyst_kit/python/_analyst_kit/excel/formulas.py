"""Cautions that a workbook has formulas whose values were never calculated."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from xml.etree import ElementTree
from zipfile import ZipFile

from ..cautions import caution_once
from .xlsx import WorkbookIndex, formula_lacks_value, shape_of

BLOCK_BYTES = 1 << 20
# Sheets are searched by regex, since parsing would take longer than calamine's own read.
FORMULA_TAG = re.compile(rb"f(?<=[<:]f)[ >/]")
FORMULA_CELL = re.compile(
    rb"<(?:\w+:)?c\b(?P<attributes>[^>]*)>\s*"
    rb"<(?:\w+:)?f\b[^>]*?(?:/>|>(?P<formula>[^<]*)<[^>]*>)\s*"
    rb"(?:<(?:\w+:)?v\b[^>]*>(?P<value>[^<]*))?"
)
ODS_CONTENT = "content.xml"
ODS_SHEET_OR_FORMULA = re.compile(
    rb'<table:table\s[^<]*?table:name="(?P<sheet>[^"]*)"'
    rb"|<table:table-cell(?P<attributes>\s[^<]*?table:formula=[^<]*)(?P<text><text:p)?"
)
ODS_VALUE = re.compile(rb"office:(\w+-)?value=")


def caution_about_formulas(archive: ZipFile) -> None:
    """Print a caution that names the sheets of an .xlsx or .ods whose formulas have no value."""
    with suppress(Exception):  # leave a bad file for the script's library to report
        is_ods = ODS_CONTENT in archive.namelist()
        find = ods_sheets_without_values if is_ods else sheets_without_values
        caution_about_sheets(archive.filename, list(dict.fromkeys(find(archive))))


def caution_about_sheets(file_name: str | None, sheets: list[str]) -> None:
    """Print a caution that these sheets, if there are any, have formulas with no value."""
    if sheets:
        caution_once(
            f"Caution: in {file_name or 'this workbook'}, formulas on"
            f" {', '.join(map(repr, sheets))} have no stored value, and read as empty or 0."
            " Work them out from their inputs."
        )


def sheets_without_values(archive: ZipFile) -> Iterator[str]:
    """Yield the name of each .xlsx sheet that has a formula with no stored value.

    A stored 0 counts as a real result if the same formula has a non-zero result in another cell.
    """
    index = WorkbookIndex(archive)
    for name, part in index.sheet_parts.items():
        with_zero: set[str] = set()
        with_result: set[str] = set()
        for cell in formula_cells(archive, part):
            if cell_lacks_value(cell, is_uncalculated=False):
                yield name
                break
            if index.is_uncalculated:
                shapes = with_zero if cell_lacks_value(cell, is_uncalculated=True) else with_result
                shapes.add(shape_of((cell["formula"] or b"").decode(errors="replace")))
        if with_zero - with_result:
            yield name


def ods_sheets_without_values(archive: ZipFile) -> Iterator[str]:
    """Yield an .ods sheet's name once for each of its formulas that has no stored value."""
    sheet = ""
    for rows in blocks_of_rows(archive, ODS_CONTENT):
        for found in ODS_SHEET_OR_FORMULA.finditer(rows):
            if found["sheet"] is not None:
                sheet = ElementTree.fromstring(b'<a name="%b"/>' % found["sheet"]).attrib["name"]
            elif not (found["text"] or ODS_VALUE.search(found["attributes"])):
                yield sheet


def formula_cells(archive: ZipFile, part: str) -> Iterator[re.Match[bytes]]:
    """Yield a match of `FORMULA_CELL` for each formula in a sheet's XML."""
    for rows in blocks_of_rows(archive, part):
        if FORMULA_TAG.search(rows):
            yield from FORMULA_CELL.finditer(rows)


def blocks_of_rows(archive: ZipFile, part: str) -> Iterator[bytes]:
    """Yield a sheet's XML in blocks that end with a row, so that no cell is split."""
    rest = b""
    with archive.open(part) as sheet:
        while block := sheet.read(BLOCK_BYTES):
            rows, _, rest = (rest + block).rpartition(b"row>")
            yield rows


def cell_lacks_value(cell: re.Match[bytes], is_uncalculated: bool) -> bool:
    """Return whether a matched formula cell has no calculated result stored."""
    if cell["value"] is None:
        return True
    stored = cell["value"].decode(errors="replace")
    is_text = b'"str"' in cell["attributes"]
    return formula_lacks_value(stored, is_text=is_text, is_uncalculated=is_uncalculated)
