"""The kit against the plain libraries: results, errors and warnings on generated files, and pandas' own tests."""

import json
import random
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

READINGS = f"python3 -P {shlex.quote(str(Path(__file__).with_name('readings.py')))}"
BEYOND_THE_SAMPLE = 22_600
# Each is a field of a column, and its value. The first rows of a file have the first two of each.
AMOUNTS = {"9": 9, "10": 10, "": None, "09": 9, "00": 0, "0.25": 0.25, "09.5": 9.5, "-3": -3, "1e2": 100, " 7": 7}
SHOPS = ["Mill", "Oak", "'s-Hertogenbosch", "Forli'", "a, b", 'say "x"', '5" pipe', "é", "No #5", "two\nlines"]
DAYS = [
    ("2026-03-25", "2026-03-26", "2026-03-27 10:30:00"),
    ("25/03/2026", "26/03/2026", "27/03/2026 10:30"),
    ("2026-03-25 08:00:00", "2026-03-26 09:00:00", "2026-03-27 10:30:00+01:00"),
]
FLAWS = [None, None, None, "title", "trailing separator", "row names", "wide row", "short row", "blank line"]
PANDAS_OPTIONS = [
    "",
    "engine='python'",
    "engine='pyarrow'",
    "parse_dates=['day']",
    "dtype={'shop': str}, converters={'shop': str}",
    "usecols=['shop', 'paid']",
    "keep_default_na=False, na_values={'paid': ['']}",
    "on_bad_lines='warn'",
    "index_col=0",
    "nrows=2",
    "skipfooter=1",
    "dtype=str",
]
DUCKDB_OPTIONS = ["", "", ", header=true,", ", ignore_errors=true", ", null_padding=true", ", types={'day': 'TEXT'}"]


class Reading(NamedTuple):
    expression: str
    right: object  # None if the options leave that open
    is_clean: bool  # nothing in the file calls for the kit
    is_guarded: bool = False  # the kit answers for a wrong result, even one that the library gives too


def quoted(field, quote, always):
    needs_it = field.startswith(quote) or any(mark in field for mark in ",\n")
    return quote + field.replace(quote, quote * 2) + quote if always or needs_it else field


def generate(chance, path):
    """Write a table with some traps, and return readings of it."""
    separator, ending = chance.choice(",,;\t"), chance.choice(["\n", "\n", "\r\n"])
    quote, always = chance.choice([('"', False), ('"', False), ('"', True), ("'", True)])
    flaw, days = chance.choice(FLAWS), chance.choice(DAYS)
    is_clean = chance.random() < 0.2 and quote == '"' and flaw is None
    rows = [(days[0], "Mill", "9"), (days[1], "Oak", "10")] * (chance.choice([4, 6, BEYOND_THE_SAMPLE]) // 2)
    for _ in range(0 if is_clean else chance.randint(1, 3)):
        rows.append((chance.choice([*days, days[0]]), chance.choice(SHOPS), chance.choice(list(AMOUNTS))))

    def line(fields):
        return separator.join(quoted(field, quote, always) for field in fields)

    spelled = {row: line(row) for row in set(rows)}
    header, lines, titles = line(["day", "shop", "paid"]), [spelled[row] for row in rows], []
    if flaw == "title":
        titles = ["Takings", ""]
    elif flaw == "trailing separator":
        lines = [each + separator for each in lines]
    elif flaw == "row names":
        header += separator + line(["note"])
        lines = [f'"{number}"{separator}{each}{separator}' for number, each in enumerate(lines, 1)]
    elif flaw == "wide row":
        lines[chance.choice([2, -1])] += separator + "more"
    elif flaw == "short row":
        lines.append(line([days[0], "Elm"]))
        rows.append((days[0], "Elm", ""))
    elif flaw == "blank line":
        lines.insert(2, "")
    path.write_bytes((ending.join([*titles, header, *lines]) + ending).encode())

    amounts = [AMOUNTS[paid] for _, _, paid in rows if paid]
    layout = f"{path.name!r}, sep={separator!r}, quotechar={quote!r}, skiprows={len(titles)}"
    read = f"pandas.read_csv({layout}, {chance.choice(PANDAS_OPTIONS)})"
    options = chance.choice(DUCKDB_OPTIONS)
    source = f"read_csv('{path.name}'{options})" if options else f"'{path.name}'"
    is_guarded = "ignore_errors" not in options and "null_padding" not in options

    def asked(columns, rest=""):
        return f"ask({f'SELECT {columns} FROM {source}{rest}'!r})"

    return [
        Reading(f"float({read}.paid.astype(float).sum())", sum(amounts), is_clean),
        Reading(f"{read}.tail().to_csv()", None, is_clean),
        Reading(asked("count(*)"), [[len(rows)]], is_clean, is_guarded),
        Reading(asked("sum(paid)"), [[sum(amounts)]], is_clean, is_guarded),
        Reading(asked("max(paid)"), [[max(amounts)]], is_clean),
        Reading(asked("shop", f" OFFSET {len(rows) - 1}"), [[rows[-1][1]]], is_clean),
        Reading(asked("day::DATE::TEXT, paid", " LIMIT 1"), [["2026-03-25", 9]], is_clean),
    ]


def fault_in(reading, plain, kit):
    """Return how the kit did worse than the plain library, or None."""
    if reading.is_clean and kit != plain:
        return "it changed the reading of a clean file"
    if kit["error"] and not plain["error"]:
        return "it failed a call that works"
    if kit["warnings"] != plain["warnings"] and (kit["result"], kit["error"]) == (plain["result"], plain["error"]):
        return "it changed the warnings"
    if any("analyst_kit" in each or "<defaults>" in each for each in kit["warnings"]):
        return "it took the blame for a warning"
    if reading.right is None or kit["result"] == reading.right:
        return None
    if plain["result"] == reading.right:
        return "it made a right result wrong"
    if reading.is_guarded and not (kit["error"] or kit["caution"]):
        return "it left a wrong result silent"
    return None


@pytest.mark.parametrize(("seed", "files"), [(0, 15), (1, 50), (2, 50)])
@pytest.mark.extended
def test_the_kit_does_no_worse_on_generated_files(shell, seed, files):
    chance = random.Random(seed)
    readings = [each for number in range(files) for each in generate(chance, shell.workspace / f"{number}.csv")]
    expressions = json.dumps([reading.expression for reading in readings])
    plain, kit = (json.loads(shell.output(READINGS, stdin=expressions, with_kit=each)) for each in (False, True))
    compared = zip(readings, plain, kit, strict=True)
    faults = [f"{fault}: {each}" for each in compared if (fault := fault_in(*each))]
    assert not faults, "\n".join(faults)
    assert any(each["warnings"] for each in plain) and any(each["error"] for each in plain) and kit != plain


@pytest.mark.extended
def test_pandas_own_parser_tests_pass(shell):
    folder = shlex.quote(str(Path(find_spec("pandas").origin).with_name("tests") / "io/parser"))
    options = "-q -p no:cacheprovider -m 'not network and not slow' --no-strict-data-files"
    command = f"python3 -B -m pytest {folder} --ignore {folder}/test_network.py {options}"
    done = shell.run(command, seconds=900, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0, done.stdout[-5000:]
