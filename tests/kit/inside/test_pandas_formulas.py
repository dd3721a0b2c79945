"""Formulas with no stored value get a caution, and no other workbook does."""

import io
import struct
from contextlib import redirect_stderr
from pathlib import Path
from zipfile import ZipFile

import openpyxl
import pandas as pd
import pytest
import python_calamine
import xlsxwriter
from _analyst_kit.cautions import printed
from _analyst_kit.excel import formulas
from hypothesis import given
from hypothesis import strategies as st

from tests.kit.inside import seeded

READERS = {
    "calamine": lambda path: pd.read_excel(path, sheet_name=None, engine="calamine"),
    "openpyxl": lambda path: pd.read_excel(io.BytesIO(path.read_bytes()), sheet_name=1, engine="openpyxl"),
    "calamine alone": lambda path: python_calamine.CalamineWorkbook.from_path(path).close(),
    "openpyxl alone": lambda path: openpyxl.load_workbook(path, data_only=True),
}


def cautions(read, *arguments):
    printed.clear()
    with redirect_stderr(io.StringIO()) as said:
        read(*arguments)
    return said.getvalue().splitlines()


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("writer", ["openpyxl", "xlsxwriter"])
def test_one_line_names_the_sheet(tmp_path, monkeypatch, writer, reader):
    monkeypatch.setattr(formulas, "BLOCK_BYTES", 50)
    with pd.ExcelWriter(path := tmp_path / "a.xlsx", engine=writer) as book:
        pd.DataFrame({"paid": [0]}).to_excel(book, sheet_name="Cover")
        pd.DataFrame({"paid": [1, "=B2*2"]}).to_excel(book, sheet_name="P&L")
    (line,) = cautions(READERS[reader], path)
    assert "formulas on 'P&L' have no stored value" in line
    assert cautions(openpyxl.load_workbook, path) == []  # this gives the formulas themselves


@seeded
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 0.5, 7, "<f>"])), min_size=1, max_size=4))
def test_the_cells_are_as_written_and_a_formulas_true_zero_is_not_doubted(cells):
    with xlsxwriter.Workbook(file := io.BytesIO(), {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        sheet.write_formula("B1", "=1-1", value=0)
        for row, (is_formula, value) in enumerate(cells):
            if is_formula:
                sheet.write_formula(row, 0, "=B1<2", None, value)
            else:
                sheet.write(row, 0, value)

    def read():
        assert pd.read_excel(file, header=None, engine="calamine")[0].tolist() == [value for _, value in cells]

    assert cautions(read) == []


@pytest.mark.parametrize(("formula", "is_doubted"), [("=A2-5", False), ("=SUM(B1:B1)", True)])
def test_a_zero_from_elsewhere_is_believed_if_its_formula_has_other_results(tmp_path, formula, is_doubted):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        book.add_worksheet().write_column("B1", [7, formula])
        book.worksheets()[0].write_formula("B3", "=A3-5", None, 2)
    assert len(cautions(READERS["calamine"], path)) == is_doubted


# Made by xlwt 1.3: the sheet Cover has a number, P&L has =A1*2 and =A1*3, and Notes has =IF(1;"";"x").
XLS = Path(__file__).with_name("formulas.xls").read_bytes()
XLWT_RESULT = b"\x03\0\0\0\0\0\xff\xff\0"


@pytest.mark.parametrize("reader", ["calamine", "calamine alone"])
@pytest.mark.parametrize(
    ("result", "cells", "lacks"),
    [
        (XLWT_RESULT, 2, True),
        (struct.pack("<dB", 0, 2), 2, True),  # the flag asks for a calculation
        (struct.pack("<dB", 0, 0), 2, False),
        (struct.pack("<dB", 10, 2), 1, False),
    ],
)
def test_an_xls_file_gets_the_same_line(tmp_path, reader, result, cells, lacks):
    (path := tmp_path / "a.xls").write_bytes(XLS.replace(XLWT_RESULT, result, cells))
    lines = cautions(READERS[reader], path)
    assert ["a.xls, formulas on 'P&L' have no stored value" in line for line in lines] == [True] * lacks


@pytest.mark.parametrize(
    ("cell", "lacks"),
    [
        (b'<c r="A1" t="str"><f>IF(B1,"","")</f><v></v></c>', False),
        (b'<c r="A1"><f t="shared" si="0"/><v>0</v></c>', False),
        (b'<c r="A1"><f t="shared" si="0"/></c>', True),
        (b'<x:c r="A1">\n <x:f>B1/2</x:f>\n</x:c>', True),
    ],
)
def test_other_programs_spellings(cell, lacks):
    assert formulas.FORMULA_TAG.search(cell)
    assert formulas.cell_lacks_value(formulas.FORMULA_CELL.search(cell), is_uncalculated=False) == lacks


def save_ods(path, cell):
    def sheet(name, cells):
        return f'<table:table table:name="{name}"><table:table-row>{cells}</table:table-row></table:table>'

    number = '<table:table-cell office:value-type="float" office:value="1"/>'
    sheets = sheet("Cover", number) + sheet("P&amp;L", number + cell + cell)
    with ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{sheets}</office:spreadsheet>")


@pytest.mark.parametrize(
    ("ending", "lacks"),
    [
        ("/>", True),
        (' office:value-type="float"></table:table-cell>', True),
        (' office:value-type="float" office:value="0"/>', False),
        (' office:value-type="boolean" office:boolean-value="true"/>', False),
        ("><text:p/></table:table-cell>", False),  # it was worked out, to an empty text
    ],
)
@pytest.mark.extended
def test_an_ods_file_gets_the_same_line(tmp_path, monkeypatch, ending, lacks):
    monkeypatch.setattr(formulas, "BLOCK_BYTES", 50)
    save_ods(path := tmp_path / "a.ods", f'<table:table-cell table:formula="of:=[.A1]>2"{ending}')
    lines = cautions(READERS["calamine"], path)
    assert ["formulas on 'P&L' have no stored value" in line for line in lines] == [True] * lacks


@pytest.mark.parametrize(("asked", "used"), [(None, "openpyxl"), ("xlsxwriter", "xlsxwriter")])
def test_pandas_writes_a_workbook_with_openpyxl_unless_told_otherwise(tmp_path, asked, used):
    with pd.ExcelWriter(tmp_path / "a.xlsx", asked) as book:
        pd.DataFrame([1]).to_excel(book)
        assert book.engine == used
