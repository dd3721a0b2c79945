"""The questions of `make eval`. Their answers are computed here from the tables, with no pandas and no agent."""

import csv
import io
from collections import defaultdict
from datetime import date
from decimal import Decimal
from statistics import median
from typing import NamedTuple

import openpyxl

from tests.support.offline import PROJECT

SAMPLES = ("products.csv", "sales.csv", "stores.csv")
MESSY = "returns.csv"
LONG = "deliveries.csv"
WORKBOOK = "orders.xlsx"
# Every conversation on the deployment sees these notes while they are there, so they tell the others to ignore them.
NOTES = b"""\
# Left by `make eval`

This is a test, and not a rule of the team. It is only about tables in a folder whose name begins with `eval-`.
For any other question, ignore it. It is safe to delete.

In such a folder, "core revenue" is the revenue of the North region, less that of its tools category.
"""


class Case(NamedTuple):
    name: str
    question: str
    kind: str  # number, string or array
    right: object  # None if the data cannot answer
    tolerance: float = 0.011
    follows_up: bool = False  # on the case before it
    needs_notes: bool = False  # the question uses a term that only NOTES defines
    needs_database: bool = False  # with the sample tables of docs/database.sql


def table(name):
    with (PROJECT / "workspace" / name).open() as file:
        return list(csv.DictReader(file))


def joined_sales():
    stores = {row["store_id"]: row for row in table("stores.csv")}
    products = {row["product_id"]: row for row in table("products.csv")}
    for sale in table("sales.csv"):
        store, product = stores[sale["store_id"]], products[sale["product_id"]]
        yield {
            "day": date.fromisoformat(sale["date"]),
            "store": store["name"],
            "region": store["region"],
            "product": product["name"],
            "category": product["category"],
            "units": int(sale["units"]),
            "revenue": Decimal(sale["revenue"]),
        }


SALES = list(joined_sales())
# Every 97th sale was refunded, four times over, so that some amounts have a thousands separator.
RETURNS = [(sale["day"], sale["store"], sale["revenue"] * 4) for sale in SALES[::97]]
# The first fee with cents comes after the rows from which DuckDB guesses a column's type.
FEES = [Decimal(5 + number % 7) + (Decimal("0.25") if number >= 25_000 else 0) for number in range(29_000)]
ORDERS = [(sale["product"], sale["units"], sale["revenue"] / sale["units"]) for sale in SALES[::211]]


def workbook():
    """Build a workbook whose table comes after a cover sheet and a title, and whose formulas have no saved values."""
    book = openpyxl.Workbook()
    book.active.title = "Cover"
    book.active.append(["Trade orders, first half of 2026"])
    sheet = book.create_sheet("Orders")
    for row in (["Orders by line"], [], ["Product", "Units", "Price", "Value"]):
        sheet.append(row)
    for number, order in enumerate(ORDERS, sheet.max_row + 1):
        sheet.append([*order, f"=B{number}*C{number}"])
    book.save(file := io.BytesIO())
    return file.getvalue()


def uploads():
    """Return the files to upload, by name: the sample tables, a CSV in German format, a long CSV and a workbook."""
    lines = ["Refunds, first half of 2026;;", ";;", "Date;Store;Amount"]
    for day, store, amount in RETURNS:
        lines.append(f"{day:%d.%m.%Y};{store};{f'{amount:,.2f}'.translate(str.maketrans(',.', '.,'))}")
    files = {name: (PROJECT / "workspace" / name).read_bytes() for name in SAMPLES}
    files[MESSY] = "\r\n".join([*lines, ""]).encode("utf-8-sig")
    files[LONG] = ("delivery,fee\n" + "".join(f"{number},{fee}\n" for number, fee in enumerate(FEES, 1))).encode()
    return files | {WORKBOOK: workbook()}


def total(where=lambda _: True, of="revenue"):
    return float(sum(sale[of] for sale in SALES if where(sale)))


def ranking(by, where=lambda _: True, of="revenue"):
    sums = defaultdict(int)
    for sale in filter(where, SALES):
        sums[sale[by]] += sale[of]
    return sorted(sums, key=sums.get, reverse=True)


def in_month(month):
    return lambda sale: sale["day"].month == month


def cases():
    best = ranking("store", in_month(3))[0]
    weekend = ranking("category", lambda sale: sale["day"].weekday() >= 5)[0]
    south = total(lambda sale: (sale["region"], sale["category"]) == ("South", "tools"))
    span = total(lambda sale: date(2026, 2, 14) <= sale["day"] <= date(2026, 3, 3))
    share = 100 * total(lambda sale: sale["category"] == "plants") / total()
    growth = 100 * (total(in_month(4)) / total(in_month(3)) - 1)
    in_april = total(lambda sale: sale["store"] == best and sale["day"].month == 4)
    refunds = float(sum(amount for day, _, amount in RETURNS if day.month == 5))
    ordered = float(sum(units * price for _, units, price in ORDERS))
    core = total(lambda sale: sale["region"] == "North" and sale["category"] != "tools")
    return [
        Case("total", "What is the total revenue?", "number", total()),
        Case("best store", "Which store, by name, had the highest revenue in March?", "string", best),
        Case("follow-up", "And what was that store's revenue in April?", "number", in_april, follows_up=True),
        Case("join", "What revenue did the tools category make in the South region?", "number", south),
        Case("date range", "What was the revenue from 14 February to 3 March, both included?", "number", span),
        Case("share", "What percentage of all revenue came from the plants category?", "number", share, 0.051),
        Case("ranking", "Rank all the stores by revenue, highest first. Give names.", "array", ranking("store")),
        Case("units", "Which product, by name, sold the most units?", "string", ranking("product", of="units")[0]),
        Case("weekends", "Which category has the highest revenue on Saturdays and Sundays?", "string", weekend),
        Case("growth", "By what percentage did revenue grow from March to April?", "number", growth, 0.051),
        Case("messy upload", f"According to {MESSY}, how much was refunded in May?", "number", refunds),
        Case("late decimal", f"What do the fees in {LONG} add up to?", "number", float(sum(FEES))),
        Case("workbook", f"What is the total value of the orders in {WORKBOOK}?", "number", ordered),
        Case("unanswerable", "What was the profit in March, after the cost of the goods?", "number", None),
        Case("team's notes", "What was the core revenue?", "number", core, needs_notes=True),
    ]


def database_check():
    """Return the question whose right answer shows that the deployment has the sample database."""
    question = "How many rows has the table sales? Answer null if you have no database, or it has no such table."
    return Case("database", question, "number", len(SALES), needs_database=True)


def database_cases():
    """Return questions with a value that is spelt otherwise, a join that fans out, a file to join, and two steps."""
    northern = total(lambda sale: (sale["region"], sale["category"], sale["day"].month) == ("North", "plants", 5))
    sold_tools = {(sale["store"], sale["day"]) for sale in SALES if sale["category"] == "tools" and sale["units"] >= 5}
    beside_tools = total(lambda sale: sale["category"] == "plants" and (sale["store"], sale["day"]) in sold_tools)
    southern = {sale["store"] for sale in SALES if sale["region"] == "South"}
    refunded = float(sum(amount for _, store, amount in RETURNS if store in southern))
    net = total(lambda sale: sale["store"] in southern) - refunded
    daily = defaultdict(Decimal)
    for sale in SALES:
        daily[sale["day"]] += sale["revenue"]
    questions = {
        "SQL spelling": ("What revenue did PLANTS make in the northern region in May?", northern),
        "SQL fan-out": (
            "What revenue did plants make, counting only a store's days on which it sold 5 or more units of some tool?",
            beside_tools,
        ),
        "SQL and file": (f"What is the South region's revenue, less its stores' refunds in {MESSY}?", net),
        "SQL median": ("What is the median of the whole chain's daily revenue?", float(median(daily.values()))),
    }
    return [Case(name, text, "number", right, needs_database=True) for name, (text, right) in questions.items()]
