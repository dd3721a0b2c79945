"""What an .xlsx sheet's values do not show. Neither workbook library tells it in little memory."""

import posixpath
import re
from collections import UserString, defaultdict
from xml.etree.ElementTree import Element, fromstring
from xml.parsers import expat
from zipfile import ZipFile

from .wording import counted, cut

MAIN_PART = "xl/workbook.xml"
MOST_BYTES = 100_000_000  # of a sheet's XML
START_BYTES = 10_000_000  # of a larger one's
CHUNK_BYTES = 1_000_000
MOST_NAMED = 5
TRUE = ("1", "true")
BUILT_IN_PERCENTAGES = {"9", "10"}
LITERALS = re.compile(r'"[^"]*"|\\.')


class Unread(UserString):
    """Stands for a cell that the libraries would give as empty, or as a false 0."""


NO_VALUE = Unread("(formula)")


class Survey:
    """One sheet's hidden parts and odd cells, noted as its XML goes by."""

    def __init__(self, percent_styles: set[str], is_uncalculated: bool) -> None:
        self.is_whole = True
        self.rows = 0
        self.columns: set[str] = set()  # the letters of those with a value
        self.unread: defaultdict[int, dict[int, Unread]] = defaultdict(dict)  # by row and column
        self._percent_styles = percent_styles
        self._is_uncalculated = is_uncalculated
        self._hidden_rows: list[str] = []
        self._hidden_columns: list[str] = []
        self._errors: list[str] = []
        self._valueless: list[str] = []
        self._percentages: set[str] = set()
        self._cell: dict[str, str] = {}
        self._cells_in_row = 0
        self._has_formula = False
        self._text: list[str] = []

    def read(self, archive: ZipFile, part: str) -> None:
        self.is_whole = archive.getinfo(part).file_size <= MOST_BYTES
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = self._text.append
        with archive.open(part) as file:
            for _ in range((MOST_BYTES if self.is_whole else START_BYTES) // CHUNK_BYTES):
                parser.Parse(file.read(CHUNK_BYTES))

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        tag = name.rpartition(":")[2]
        if tag == "c":
            self._cell = attributes
            self._cells_in_row += 1
            self._has_formula = False
            self._text.clear()
        elif tag == "f":
            self._has_formula = True
        elif tag == "row":
            self.rows = int(attributes.get("r", self.rows + 1))
            self._cells_in_row = 0
            if attributes.get("hidden") in TRUE:
                self._hidden_rows.append(str(self.rows))
        elif tag == "col" and attributes.get("hidden") in TRUE:
            columns = range(int(attributes["min"]) - 1, int(attributes["max"]))
            self._hidden_columns += map(letters, columns)

    def _end(self, name: str) -> None:
        tag = name.rpartition(":")[2]
        if tag == "f":
            self._text.clear()
        elif tag == "c":
            self._note_cell("".join(self._text).strip())

    def _note_cell(self, value: str) -> None:
        place = self._cell.get("r") or f"{letters(self._cells_in_row - 1)}{self.rows}"
        kind = self._cell.get("t", "n")
        column = place.rstrip("0123456789")
        if value or self._has_formula:
            self.columns.add(column)
        if self._has_formula:
            # XlsxWriter stores 0, and asks for a calculation when the workbook is opened.
            is_placeholder = self._is_uncalculated and value == "0"
            if is_placeholder or not (value or kind == "str"):
                self._valueless.append(place)
                self.unread[self.rows][column_of(column)] = NO_VALUE
        if kind == "e":
            self._errors.append(f"{place} {value}")
            self.unread[self.rows][column_of(column)] = Unread(value)
        elif value and kind == "n" and self._cell.get("s") in self._percent_styles:
            self._percentages.add(column)

    def cautions(self) -> list[str]:
        hidden_columns = [column for column in self._hidden_columns if column in self.columns]
        percentages = sorted(self._percentages, key=column_of)
        found = [
            (self._valueless, "formula", " with no stored value, read as empty or 0"),
            (self._errors, "error cell", ", read as empty"),
            (self._hidden_rows, "hidden row", ", read like any other"),
            (hidden_columns, "hidden column", ""),
            (percentages, "column", " with percentages, where 5% is read as 0.05"),
        ]
        said = [
            f"{counted(len(places), noun)}{effect} ({some_of(places)})"
            for places, noun, effect in found
            if places
        ]
        return said if self.is_whole else [*said, f"only {self.rows:,} rows were checked"]


class Package:
    """The parts of an .xlsx that its sheets share."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        book = self._parsed(MAIN_PART)
        links = self._parsed("xl/_rels/workbook.xml.rels")
        targets = {link.get("Id"): link.get("Target", "") for link in links}
        self._parts = {
            sheet.get("name"): posixpath.normpath(posixpath.join("/xl", targets[link]))[1:]
            for sheet in book.iterfind("{*}sheets/{*}sheet")
            for attribute, link in sheet.items()
            if attribute.endswith("}id") and link in targets
        }
        settings = book.iterfind("{*}calcPr")
        self._is_uncalculated = any(each.get("fullCalcOnLoad") in TRUE for each in settings)
        self._percent_styles = percent_styles(self._parsed("xl/styles.xml"))

    def survey(self, sheet_name: str) -> Survey | None:
        """None for a sheet that has no part of its own."""
        if sheet_name not in self._parts:
            return None
        survey = Survey(self._percent_styles, self._is_uncalculated)
        survey.read(self._archive, self._parts[sheet_name])
        return survey

    def _parsed(self, part: str) -> Element:
        is_there = part in self._archive.namelist()
        return fromstring(self._archive.read(part)) if is_there else Element("missing")


def percent_styles(styles: Element) -> set[str]:
    formats = BUILT_IN_PERCENTAGES | {
        each.get("numFmtId")
        for each in styles.iterfind("{*}numFmts/{*}numFmt")
        if "%" in LITERALS.sub("", each.get("formatCode", ""))
    }
    cell_styles = enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(number) for number, style in cell_styles if style.get("numFmtId") in formats}


def some_of(places: list[str]) -> str:
    named = ", ".join(cut(place, 30) for place in places[:MOST_NAMED])
    return named + (", …" if len(places) > MOST_NAMED else "")


def letters(column: int) -> str:
    """A for 0, and AA for 26."""
    before, place = divmod(column, 26)
    return (letters(before - 1) if before else "") + chr(ord("A") + place)


def column_of(name: str) -> int:
    """0 for A."""
    return (column_of(name[:-1]) + 1) * 26 + ord(name[-1]) - ord("A") if name else -1
