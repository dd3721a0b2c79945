"""Cautions that a workbook has formulas whose values were never worked out.

openpyxl stores no value. XlsxWriter stores 0, and asks for all to be worked out on opening.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from xml.etree import ElementTree
from zipfile import ZipFile

BLOCK_BYTES = 1 << 20
# A sheet is searched and not parsed, which would take longer than calamine takes to read it.
FORMULA_TAG = re.compile(rb"f(?<=[<:]f)[ >/]")
FORMULA_CELL = re.compile(
    rb"<(?:\w+:)?c\b(?P<attributes>[^>]*)>\s*"
    rb"<(?:\w+:)?f\b[^>]*?(?:/>|>[^<]*<[^>]*>)\s*"
    rb"(?:<(?:\w+:)?v\b[^>]*>(?P<value>[^<]*))?"
)
ODS_CONTENT = "content.xml"
ODS_SHEET_OR_FORMULA = re.compile(
    rb'<table:table\s[^<]*?table:name="(?P<sheet>[^"]*)"'
    rb"|<table:table-cell(?P<attributes>\s[^<]*?table:formula=[^<]*)(?P<text><text:p)?"
)
ODS_VALUE = re.compile(rb"office:(\w+-)?value=")

said: set[str] = set()


def caution(archive: ZipFile) -> None:
    sheets = []
    with suppress(Exception):  # what is wrong with a file is for its library to say
        is_ods = ODS_CONTENT in archive.namelist()
        find = ods_sheets_without_values if is_ods else sheets_without_values
        sheets = list(dict.fromkeys(find(archive)))
    line = (
        f"Caution: in {archive.filename or 'this workbook'}, formulas on"
        f" {', '.join(map(repr, sheets))} have no stored value, and read as empty or 0."
        " Work them out from their inputs."
    )
    if sheets and line not in said:
        said.add(line)
        print(line, file=sys.stderr)


def sheets_without_values(archive: ZipFile) -> Iterator[str]:
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.attrib["Id"]: link.attrib["Target"] for link in links}
    settings = book.iterfind("{*}calcPr")
    doubts_zero = any(each.get("fullCalcOnLoad") in ("1", "true") for each in settings)
    for sheet in book.iterfind("{*}sheets/{*}sheet"):
        (target,) = (targets[value] for name, value in sheet.items() if name.endswith("}id"))
        part = target[1:] if target.startswith("/") else f"xl/{target}"
        if any(lacks_value(cell, doubts_zero) for cell in formula_cells(archive, part)):
            yield sheet.attrib["name"]


def ods_sheets_without_values(archive: ZipFile) -> Iterator[str]:
    sheet = ""
    for rows in whole_rows(archive, ODS_CONTENT):
        for found in ODS_SHEET_OR_FORMULA.finditer(rows):
            if found["sheet"] is not None:
                sheet = ElementTree.fromstring(b'<a name="%b"/>' % found["sheet"]).attrib["name"]
            elif not (found["text"] or ODS_VALUE.search(found["attributes"])):
                yield sheet


def formula_cells(archive: ZipFile, part: str) -> Iterator[re.Match[bytes]]:
    for rows in whole_rows(archive, part):
        if FORMULA_TAG.search(rows):
            yield from FORMULA_CELL.finditer(rows)


def whole_rows(archive: ZipFile, part: str) -> Iterator[bytes]:
    rest = b""
    with archive.open(part) as sheet:
        while block := sheet.read(BLOCK_BYTES):
            rows, _, rest = (rest + block).rpartition(b"row>")
            yield rows


def lacks_value(cell: re.Match[bytes], doubts_zero: bool) -> bool:
    if cell["value"]:
        return doubts_zero and cell["value"] == b"0"
    is_empty_text = cell["value"] is not None and b'"str"' in cell["attributes"]
    return not is_empty_text
