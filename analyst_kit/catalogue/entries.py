"""What the catalogue says of one file, or of one series."""

import os
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from describe.wording import quoted, tagless

from . import series
from .outlines import Outlines
from .walk import Inputs


class Entry(NamedTuple):
    path: str
    lines: list[str]


def entries_for(group: list[str], inputs: Inputs, outlines: Outlines) -> Iterator[Entry]:
    """The group's own, and then those of the members whose header differs."""

    def entry(path: str, remark: str) -> Entry:
        return entry_for(path, inputs.files[path], remark, outlines)

    first = group[0]
    if len(group) == 1:
        yield entry(first, "")
        return
    others = by_other_header(group, outlines)
    remark = extent(group, "whose names differ only in digits", is_all=inputs.is_all)
    if others:
        remark += f"; another header is in {sum(map(len, others))} of them"
    if unread := sum(path not in outlines.known for path in group[1:]):
        remark += f"; headers not compared in {unread} of them"
    yield entry(first, remark)

    for members in others:
        if len(members) >= series.FEWEST_ALIKE:
            trait = f"of the series {quoted(first)} that have this other header"
            yield entry(members[0], extent(members, trait, is_all=inputs.is_all and not unread))
        else:
            yield from (entry(path, ", whose header differs from its series") for path in members)


def by_other_header(group: list[str], outlines: Outlines) -> list[list[str]]:
    """A member that cannot be read differs too, but an outline that is pending tells nothing."""
    if group[0] not in outlines.known:
        return []
    by_header: dict[tuple[int, str], list[str]] = {}
    for path in group:
        if reading := outlines.known.get(path):
            by_header.setdefault((reading.header, reading.failure), []).append(path)
    return list(by_header.values())[1:]


def extent(members: list[str], trait: str, *, is_all: bool) -> str:
    count, end = len(members), quoted(members[-1])
    if not is_all:
        return f", one of at least {count} files {trait}, such as {end}"
    if not series.has_sure_order(members):
        return f", one of {count} files {trait}, in no sure order, such as {end}"
    return f", the first of {count} files {trait}; the last by number is {end}"


def entry_for(path: str, status: os.stat_result, remark: str, outlines: Outlines) -> Entry:
    # A renamed folder brings in other files with old ctimes, which only this mark shows.
    mark = f"#{zlib.crc32(b'%d' % status.st_ctime_ns):08x}"[:6]
    heading = f"{quoted(path)} {mark} {in_units(status.st_size)}{remark}"
    reading = outlines.known.get(path)
    if reading is None:
        return Entry(path, [f"{heading}; not read yet"])
    if reading.failure:
        part = "the rest " if reading.lines else ""
        heading += f"; {part}cannot be read: {reading.failure}"
    return Entry(path, [heading, *(f"  {tagless(line)}" for line in reading.lines)])


def in_units(size: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
