"""Applies a library's rules to the outcomes of a read, and prints a caution for each harm."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..cautions import caution_once, printed
from .rules import DUCKDB, NAMES, TEXT, Rule

if TYPE_CHECKING:
    from describe.doubts import ColumnDoubts, Doubt, FileDoubts

MOST_COLUMNS_NAMED = 8
MOST_FILES_NAMED = 3  # for the same harm, so that a loop over many files stays quiet

files_named: Counter[str] = Counter()  # by harm


class Outcome(NamedTuple):
    """How one read of a file handled one of the file's doubts."""

    doubt: Doubt
    results: set[str]  # any of the outcomes that `rules` names
    choices: set[str]  # the options and SQL functions that the script used
    label: Any = None  # the column's name in the result, or None for a doubt about rows


class Verdict(NamedTuple):
    """Checks one file's outcomes against a library's rules, and prints the cautions."""

    rules: Sequence[Rule]
    path: str  # "" for a stream
    doubts: FileDoubts
    advice: Sequence[str] = ()  # the options that the catalogue advises for this library

    def announce(self, outcomes: Sequence[Outcome]) -> None:
        """Print one caution for each broken rule, naming the columns concerned."""
        harms = {rule: found for rule in self.rules if (found := harmed(rule, outcomes))}
        with_words = {each.label for each in outcomes if each.doubt["kind"] == "stray_words"}
        for rule, found in harms.items():
            # Separator options cannot make numbers of a column that also has words.
            is_mixed = rule.outcome == TEXT and any(each.label in with_words for each in found)
            if left := [each for each in found if not is_explained(each, harms)]:
                self._print(rule._replace(advised="") if is_mixed else rule, left)

    def _print(self, rule: Rule, found: list[Outcome]) -> None:
        labels = [each.label for each in found]
        name = os.path.basename(self.path) or "this table"
        extent = " (only a part was checked)" if "is_excerpt" in self.doubts else ""
        line = f"Caution: in {name}{extent}, {statement(rule, found)}. {self._cure(rule, found)}"
        if rule.kind == "long_ids":  # `pandas.ids` may already have reported these columns
            caution_once(line, about=f"long ids in {labels}")
        elif (about := f"{self.path} {line}") not in printed:
            harm = f"{os.path.dirname(self.path)} {rule} {labels}"
            files_named[harm] += 1
            if files_named[harm] > MOST_FILES_NAMED:
                line, about = f"{line} Further files like it get no caution.", harm
            caution_once(line, about=about)

    def _cure(self, rule: Rule, found: list[Outcome]) -> str:
        advised = [each for each in self.advice if each.partition("=")[0] in rule.advised.split()]
        # Secondary options, such as `types` or `na_values`, are no fix without a main option.
        if any(each.partition("=")[0] in rule.advised.split()[:2] for each in advised):
            return f"Pass {', '.join(advised)}."
        option, text = ("types", "'VARCHAR'") if self.rules is DUCKDB else ("dtype", "str")
        pairs = ", ".join(f"{each.label!r}: {text}" for each in found[:MOST_COLUMNS_NAMED])
        doubt = found[0].doubt
        return rule.cure.format(
            as_text=f"{option}={{{pairs}}}",
            header_line=self.doubts["header_line"],
            fields=max(each.doubt.get("fields", 0) for each in found),
            date_format=" or ".join(map(repr, doubt.get("date_formats", []))),
            date_option="timestampformat" if ":" in example_of(doubt) else "dateformat",
        )


def harmed(rule: Rule, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return the outcomes that break the rule."""
    return [
        each
        for each in outcomes
        if each.doubt["kind"] == rule.kind
        and rule.outcome in each.results
        and each.choices.isdisjoint(rule.settled_by.split())
    ]


def is_explained(outcome: Outcome, harms: dict[Rule, list[Outcome]]) -> bool:
    """Return whether another harm causes this outcome, which then needs no caution of its own."""
    kind = outcome.doubt["kind"]
    others = [each for found in harms.values() for each in found if each.doubt["kind"] != kind]
    kinds = {each.doubt["kind"] for each in others}
    if kind != "stray_words" or "titles" in kinds:
        return "titles" in kinds or (kind == "row_width" and "open_quote" in kinds)
    odd_rows = sum(each.doubt["rows"] for each in others if each.label is None)
    return outcome.doubt["rows"] <= odd_rows or any(each.label == outcome.label for each in others)


def statement(rule: Rule, found: list[Outcome]) -> str:
    """Return the phrase that names the columns or the rows, and says what became of them."""
    first, *others = found
    if first.label is None:
        said = first.doubt["text"].removeprefix("not counted: ")
        return f"{said}, {rule.outcome}" if rule.kind == "row_width" else said
    said = f"{first.label!r} {rule.outcome}: {first.doubt['text']}"
    if not others:
        return said
    names = ", ".join(repr(each.label) for each in found[1:MOST_COLUMNS_NAMED])
    more = f" and {len(found) - MOST_COLUMNS_NAMED} more" if found[MOST_COLUMNS_NAMED:] else ""
    return f"{said}. Likewise {names}{more}"


def example_of(doubt: Doubt) -> str:
    return next(iter(doubt.get("examples", [])), "")


def labelled_columns(
    doubts: FileDoubts, labels: Sequence[Any], by_place: dict[int, Any]
) -> Iterator[tuple[ColumnDoubts, Any]]:
    """Yield each doubtful column that the result has, with its label there.

    `by_place` maps positions in the file to labels, where those are known. Other columns are
    matched by name.
    """
    by_name = {bare(label): label for label in labels}
    for column in doubts["of_columns"]:
        label = by_place.get(column["place"], by_name.get(bare(column["name"])))
        if label in labels:
            yield column, label


def title_outcomes(doubts: FileDoubts, labels: Sequence[Any], choices: set[str]) -> list[Outcome]:
    """Return outcomes saying that a title was taken for the header, if that seems to be so.

    The evidence is that the result's labels lack most of the true header's names.
    """
    names = {*map(bare, doubts["names"])} - {""}
    if 2 * len(names & {*map(bare, labels)}) >= min(len(names), len(labels)):
        return []
    return [Outcome(each, {NAMES}, choices) for each in doubts["of_rows"]]


def bare(label: object) -> str:
    """Normalize a column's name for matching: lower case, with only letters and digits."""
    return re.sub(r"[\W_]+", "", str(label[0] if isinstance(label, tuple) else label)).lower()
