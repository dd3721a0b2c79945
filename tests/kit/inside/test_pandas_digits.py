"""Every digit that matters is printed."""

import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tabulate import tabulate

from tests.kit.inside import seeded

PRINTERS = {
    "series": lambda values: str(pd.Series(values)),
    "frame": lambda values: pd.DataFrame({"a": values, "b": "x"}).to_string(),
    "nullable": lambda values: str(pd.Series([*values, None], dtype="Float64")),
    "objects": lambda values: str(pd.Series([*values, "x"])),
    "index": lambda values: str(pd.Series("x", values)),
    "markdown": lambda values: pd.Series(values).to_markdown(),
    "tabulate": lambda values: tabulate([[each] for each in values]),
    "array": lambda values: str(np.array(values)).strip("[]"),
}
FIGURES = st.builds(
    lambda digits, power: float(f"{digits}e{power}"), st.integers(-(10**15), 10**15), st.integers(-20, 0)
)
CENTS = st.integers(-99_999, 99_999).map(lambda cents: cents / 100)


def numbers_in(text):
    return {float(word) for word in text.split() if word.lstrip("-")[:1].isdigit()}


@seeded
@given(st.lists(FIGURES, min_size=1, max_size=5))
def test_what_is_printed_reads_back_as_the_figure(values):
    assert [name for name, printed in PRINTERS.items() if not numbers_in(printed(values)) >= set(values)] == []


@seeded
@given(st.lists(CENTS | st.just(np.nan) | st.just(np.inf), min_size=1, max_size=5))
def test_what_was_printed_whole_is_printed_as_before(values):
    def printed():
        return [PRINTERS[name](values) for name in ("series", "frame", "nullable", "objects", "index", "array")]

    ours = printed()
    with pd.option_context("display.precision", 6), np.printoptions(precision=9):
        assert ours == printed()


@pytest.mark.parametrize("name", PRINTERS)
def test_there_is_no_exponent_and_no_noise(name):
    assert {"1234567891.23", "0.3"} <= set(PRINTERS[name]([1234567891.23, 0.1 + 0.2]).split())


@pytest.mark.parametrize("name", PRINTERS)
def test_trillions_keep_their_cents(name):
    assert "12345678901234.56" in PRINTERS[name]([12345678901234.56]).split()


def test_tabulate_keeps_the_digits_of_what_is_no_float():
    cells = [1234567890123456789, Decimal("12345678901234567.89"), np.float32(0.1), 1.5]
    assert tabulate([[each] for each in cells], tablefmt="plain").split() == list(map(str, cells))


def test_summaries_ids_and_small_floats():
    frame = pd.DataFrame({"id": [1234567890123456789], "paid": 1234567891.23, "rate": np.float32(0.1)})
    for text in (str(frame), frame.to_markdown()):
        assert {"1234567890123456789", "1234567891.23", "0.1"} <= set(text.split())
    assert str(frame.paid.describe()).count("1234567891.23") == 6


def test_a_scripts_own_options_win():
    paid = pd.Series([1234567891.23, 1 / 3])
    for option, value, wanted in [("precision", 6, "1.234568e+09"), ("float_format", "{:.1f}".format, "891.2\n")]:
        with pd.option_context(f"display.{option}", value):
            assert wanted in str(paid)
    assert "1234567891,23" in paid.to_frame().to_string(decimal=",")
    assert paid.to_string(float_format="%.1f").endswith(" 0.3") and " 0.3 " in paid.to_markdown(floatfmt=".1f")
    assert tabulate([[1 / 3]], (), "plain", ".1f") == "0.3"
    assert np.array2string(paid.to_numpy(), precision=2) == "[1.23e+09 3.33e-01]"
    assert paid.to_csv(index=False).split()[1:] == ["1234567891.23", str(1 / 3)]
    assert str(np.array([1 / 3 + 1j])) == "[0.33333333+1.j]"


STYLED = {
    "latex": lambda frame: frame.to_latex(),
    "html": lambda frame: frame.style.to_html(),
    "text": lambda frame: frame.style.format(thousands=",").to_string(),
}


@pytest.mark.parametrize("name", STYLED)
def test_a_styled_table_keeps_a_small_figure_and_the_others_are_as_before(name):
    text = STYLED[name](pd.DataFrame({"p": [3e-9, -1.5e-6, 0.0, 0.0005, 1 / 3, np.nan]}))
    wanted = ["3e-09", "-1.5e-06", "0.000000", "0.000500", "0.333333"]
    assert re.findall(r"-?\d[.\d]*e-\d+|\d\.\d+", text) == wanted


def test_a_styled_tables_own_precision_wins():
    frame = pd.DataFrame({"p": [3e-9]})
    assert "0.000000" in frame.style.format(precision=6).to_string()
    assert "0.00 " in frame.to_latex(float_format="%.2f")
    with pd.option_context("styler.format.precision", 6):
        assert "0.000000" in frame.to_latex()


def test_tabulates_own_warning_names_the_script():
    with pytest.warns(UserWarning, match="colalign") as caught:
        tabulate([[1]], colalign="left")
    assert caught[0].filename == __file__
