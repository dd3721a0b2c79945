"""Where an .xlsx file keeps its sheets, and which formulas count as having no value.

A script's caution and the `describe` command both go by this module.
"""

from __future__ import annotations

import posixpath
import re
from xml.etree.ElementTree import Element, fromstring
from zipfile import ZipFile

MAIN_PART = "xl/workbook.xml"
TRUE = ("1", "true")
REFERENCE = re.compile(r"\$?[A-Z]{1,3}\$?[0-9]+")


class WorkbookIndex:
    """The path of each sheet's XML in the archive, and whether the workbook awaits calculation."""

    def __init__(self, archive: ZipFile) -> None:
        book = parse_part(archive, MAIN_PART)
        links = parse_part(archive, "xl/_rels/workbook.xml.rels")
        targets = {link.get("Id"): link.get("Target", "") for link in links}
        self.sheet_parts = {
            sheet.get("name", ""): posixpath.normpath(posixpath.join("/xl", targets[link]))[1:]
            for sheet in book.iterfind("{*}sheets/{*}sheet")
            for attribute, link in sheet.items()
            if attribute.endswith("}id") and link in targets
        }
        settings = book.iterfind("{*}calcPr")
        self.is_uncalculated = any(each.get("fullCalcOnLoad") in TRUE for each in settings)


def parse_part(archive: ZipFile, part: str) -> Element:
    """Parse an XML file of the archive, or return an empty element if there is no such file."""
    return fromstring(archive.read(part)) if part in archive.namelist() else Element("missing")


def formula_lacks_value(stored: str, *, is_text: bool, is_uncalculated: bool) -> bool:
    """Return whether a formula's stored value is missing or is only a placeholder.

    openpyxl stores nothing. XlsxWriter stores 0, and asks for a calculation on opening.
    """
    if stored:
        return is_uncalculated and stored == "0"
    return not is_text


def shape_of(formula: str) -> str:
    """Return a formula without its cell references, so that filled-down copies compare equal.

    A stored 0 counts as a real result if a formula of the same shape on that sheet has a non-zero
    result.
    """
    return REFERENCE.sub("", formula)
