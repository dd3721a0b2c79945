"""Writes the catalogue's entry for one file, or for a series of files."""

import os
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from describe.reading import Report
from describe.wording import quoted, tagless

from . import series
from .outlines import Outlines
from .walk import Inputs


class Entry(NamedTuple):
    """One item of the catalogue: a heading, the file's outline, and its profile."""

    path: str
    lines: list[str]  # the heading, and the outline less its spare lines
    spare_lines: Sequence[str] = ()
    profile: Sequence[str] = ()

    def all_lines(self) -> list[str]:
        return [*self.lines, *self.spare_lines, *self.profile]


def entries_for(group: list[str], inputs: Inputs, outlines: Outlines) -> Iterator[Entry]:
    """Yield the entry for a file or a series, then entries for members with another header."""

    def entry(path: str, remark: str) -> Entry:
        return entry_for(path, inputs.files[path], remark, outlines)

    first = group[0]
    if len(group) == 1:
        yield entry(first, "")
        return
    others = members_with_other_headers(group, outlines)
    trait = "whose names differ only in digits"
    remark = series_remark(group, trait, is_complete=inputs.is_complete)
    if others:
        remark += f"; another header is in {sum(map(len, others))} of them"
    if unread := sum(path not in outlines.known for path in group[1:]):
        remark += f"; headers not compared in {unread} of them"
    yield entry(first, remark)

    for members in others:
        if len(members) >= series.FEWEST_ALIKE:
            trait = f"of the series {quoted(first)} that have this other header"
            is_complete = inputs.is_complete and not unread
            yield entry(members[0], series_remark(members, trait, is_complete=is_complete))
        else:
            yield from (entry(path, ", whose header differs from its series") for path in members)


def members_with_other_headers(group: list[str], outlines: Outlines) -> list[list[str]]:
    """Return the members whose header differs from the first file's, grouped by header.

    A member that cannot be read counts as different. A member not yet read is left out.
    """
    if group[0] not in outlines.known:
        return []
    by_header: dict[tuple[int, str], list[str]] = {}
    for path in group:
        if report := outlines.known.get(path):
            by_header.setdefault((report.signature, report.failure), []).append(path)
    return list(by_header.values())[1:]


def series_remark(members: list[str], trait: str, *, is_complete: bool) -> str:
    """Return the phrase that says how many files a series has, and names its last file.

    If the listing was cut short or the order is ambiguous, that file is only an example.
    """
    count, end = len(members), quoted(members[-1])
    if not is_complete:
        return f", one of at least {count} files {trait}, such as {end}"
    if not series.has_sure_order(members):
        return f", one of {count} files {trait}, in no sure order, such as {end}"
    return f", the first of {count} files {trait}; the last by number is {end}"


def entry_for(path: str, status: os.stat_result, remark: str, outlines: Outlines) -> Entry:
    """Build a file's entry: its name, version mark, size and `remark`, its outline and profile.

    The heading says what is still unread. It therefore changes when the reading ends, and a
    follow-up question is sent the entry again.
    """
    # The mark reveals a change that times alone would miss, as when a renamed folder brings in
    # other files with old ctimes.
    mark = f"#{zlib.crc32(b'%d' % status.st_ctime_ns):08x}"[:6]
    heading = f"{quoted(path)} {mark} {format_size(status.st_size)}{remark}"
    report = outlines.known.get(path)
    if report is None:
        cause = ", since it may still be arriving" if path in outlines.arriving else ""
        return Entry(path, [f"{heading}; not read yet{cause}"])
    if report.failure:
        part = "the rest " if report.lines else ""
        heading += f"; {part}cannot be read: {report.failure}"
    if outlines.lacks_profile(path):
        heading += "; no profile yet"
    lines = [heading, *indented(report.lines)]
    needed = len(lines) - report.spare_lines
    return Entry(path, lines[:needed], lines[needed:], profile_lines(outlines.profiles.get(path)))


def profile_lines(report: Report | None) -> list[str]:
    if report is None:
        return []
    lacking = "no more of the profile" if report.lines else "no profile"
    return indented([*report.lines, *([f"{lacking}: {report.failure}"] if report.failure else [])])


def indented(lines: list[str]) -> list[str]:
    return [f"  {tagless(line)}" for line in lines]


def format_size(size: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
