"""Which values may be shown unasked, and how they are cut."""

import pytest

from analyst_kit.describe.values import masked, masked_name, may_be_listed, quoted_value


@pytest.mark.parametrize(
    ("table", "column", "values", "rows", "is_listed"),
    [
        ("orders", "status", ["paid", "open"], 4, True),
        ("orders", "status", ["paid", "open"], 3, False),
        ("orders", "status", [], 0, False),
        ("orders", "shop", [f"S{n}" for n in range(25)], 900, True),
        ("orders", "shop", [f"S{n}" for n in range(26)], 900, False),
        ("orders", "who", ["nobody", "Al <al@example.org>"], 900, False),
        ("orders", "apiKey", ["x"], 900, False),
        ("orders", "source", ["postgres://me:hush@db/shop"], 900, False),
        ("passwords", "value", ["x"], 900, False),
    ],
)
def test_values_are_listed_if_they_are_few_repeated_and_not_private(table, column, values, rows, is_listed):
    assert may_be_listed(table, column, values, rows) == is_listed


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("pay,sk_live_Zq81madeUp0000Key7731Xv,1", "pay,sk_l…,1"),
        ("AKIAMADEUP7EXAMPLE00", "AKIA…"),
        ("mAdeUp/K7MDeNG/bPxRfiCYexAMPLE", "mAde…"),
        ("0b7e4a52-6f0e-4f7c-9d55-0d2f6f1f4a11", "0b7e…"),
        ("P1,4242 4242 4242 4242,x", "P1,4242…,x"),
        ("3782-822463-10005", "3782…"),
        ("card 4242424242424242.0", "card 4242….0"),
    ],
)
def test_keys_and_card_numbers_are_cut(text, shown):
    assert masked(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "Umsatzsteuervoranmeldung",
        "Q1_2026_revenue_by_region",
        "2026-01-01T10:00:00Z",
        "0.30000000000000004",
        "1767225600000",
        "1.2345678901234567e-05",
        "20260101T100000Z",
    ],
)
def test_words_dates_and_figures_are_whole(text):
    assert masked(text) == text


def test_a_header_keeps_names_that_are_made_of_words_and_loses_keys():
    names = "Q1Revenue2026Actuals,customerLifetimeValueInUsdPerYear"
    assert masked_name(f"{names},sk_live_Zq81madeUp0000Key7731Xv,4242424242424242") == f"{names},sk_l…,4242…"


def test_a_value_is_one_short_visible_string():
    assert [quoted_value(each) for each in ("it's\n", "a " * 30)] == [r"'it''s\n'", f"'{'a ' * 20}…'"]
