"""Makes the sample data: Fernhollow, a fictional chain of garden shops. Running this file rewrites it."""

import csv
import random
from datetime import date, timedelta
from pathlib import Path

SEED = 2026
FIRST_DAY, LAST_DAY = date(2026, 1, 1), date(2026, 6, 30)
# id, name, region, opened, size against an average shop
STORES = [
    ("S1", "Alder Cross", "North", "2017-04-08", 1.25),
    ("S2", "Brackenford", "North", "2019-09-14", 0.85),
    ("S3", "Millpond", "South", "2020-03-21", 1.10),
    ("S4", "Quarry Hill", "South", "2022-05-07", 0.70),
    ("S5", "Wrenfield", "West", "2024-10-12", 0.95),
]
# id, name, category, price in cents, units on an average day
PRODUCTS = [
    ("P01", "Potted fern", "plants", 1450, 9),
    ("P02", "Lavender", "plants", 875, 14),
    ("P03", "Apple sapling", "plants", 3400, 3),
    ("P04", "Tomato seeds", "seeds", 325, 22),
    ("P05", "Wildflower mix", "seeds", 490, 17),
    ("P06", "Hand trowel", "tools", 1295, 8),
    ("P07", "Secateurs", "tools", 2450, 6),
    ("P08", "Watering can", "tools", 1800, 6),
    ("P09", "Compost 40 l", "supplies", 795, 30),
    ("P10", "Clay pot", "supplies", 650, 21),
    ("P11", "Plant feed", "supplies", 925, 13),
]
SEASON = {1: 0.6, 2: 0.7, 3: 1.0, 4: 1.25, 5: 1.4, 6: 1.15}
WEEKEND = {"plants": 2.0, "seeds": 1.3, "tools": 1.2, "supplies": 1.05}
FAIRS = {("S3", 3): 1.3}  # so that March's best store is not the best overall


def money(cents):
    return f"{cents // 100}.{cents % 100:02}"


def sales():
    chance = random.Random(SEED)
    for offset in range((LAST_DAY - FIRST_DAY).days + 1):
        day = FIRST_DAY + timedelta(offset)
        for store, *_, size in STORES:
            for product, _, category, price, usual in PRODUCTS:
                demand = usual * size * SEASON[day.month] * FAIRS.get((store, day.month), 1)
                demand *= WEEKEND[category] if day.weekday() >= 5 else 1
                units = round(demand * (0.7 + 0.6 * chance.random()))
                yield day, store, product, units, money(units * price)


def write(folder):
    tables = {
        "stores.csv": [("store_id", "name", "region", "opened"), *(store[:4] for store in STORES)],
        "products.csv": [("product_id", "name", "category", "unit_price"), *((*p[:3], money(p[3])) for p in PRODUCTS)],
        "sales.csv": [("date", "store_id", "product_id", "units", "revenue"), *sales()],
    }
    for name, rows in tables.items():
        with (folder / name).open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    write(Path(__file__).parents[2] / "workspace")
