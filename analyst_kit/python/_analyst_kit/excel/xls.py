"""Finds the sheets of an .xls file whose formulas were never calculated.

Records are read in file order, without following the sector table. That works because the libraries
that write formulas without values store the records contiguously.
"""

from __future__ import annotations

import re
import struct
from bisect import bisect
from collections.abc import Iterator

CONTAINER = b"\xd0\xcf\x11\xe0"  # how an .xls or any encrypted workbook begins
FIRST_RECORD = b"\x09\x08\x10\x00\x00\x06\x05\x00"  # BOF, of a BIFF8 workbook
HEAD = struct.Struct("<HH")  # a record's kind and size
SHEET, FORMULA = 0x85, 0x06
# A formula has 6 bytes for its cell, 8 for its result, 2 of flags, 6 others, and then its tokens.
# xlwt stores an empty text. Other libraries store 0, and set a flag that asks for a calculation.
NO_RESULT = rb".{6}(?:\x03\0{5}\xff\xff|\0{8}[\x01-\x03])"
ANY_FORMULA_WITH_NO_RESULT = re.compile(rb"\x06\0.." + NO_RESULT, re.DOTALL)
HAS_NO_RESULT = re.compile(NO_RESULT, re.DOTALL)
TOKENS_START = 22
EMPTY_TEXT_TOKEN = b"\x17\0\0"


def xls_sheets_without_values(data: bytes, names: list[str]) -> list[str]:
    """Return the sheets that have uncalculated formulas, or [] if any formula has a result."""
    if FIRST_RECORD not in data or not ANY_FORMULA_WITH_NO_RESULT.search(data):
        return []
    sheet_starts, found = [], {}
    for offset, kind, body in records(memoryview(data)[data.index(FIRST_RECORD) :]):
        if kind == SHEET:
            sheet_starts.append(int.from_bytes(body[:4], "little"))
        elif kind == FORMULA and not HAS_NO_RESULT.match(body):
            return []
        elif kind == FORMULA and EMPTY_TEXT_TOKEN not in bytes(body[TOKENS_START:]):
            found[names[bisect(sheet_starts, offset) - 1]] = True
    return list(found)


def records(stream: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Yield each record's offset, kind and body, up to the zeros that pad the last sector."""
    offset = 0
    while offset + HEAD.size <= len(stream):
        kind, size = HEAD.unpack_from(stream, offset)
        if not kind:
            return
        body_start = offset + HEAD.size
        yield offset, kind, stream[body_start : body_start + size]
        offset = body_start + size
