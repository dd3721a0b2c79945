"""The right answers of `make eval`, worked out again with pandas from the very bytes that it uploads."""

import io

import pandas as pd
import pytest

from tests.tools.eval_cases import LONG, MESSY, SAMPLES, WORKBOOK, cases, database_cases, uploads

pytestmark = pytest.mark.extended


def test_a_second_method_gets_the_same_answers():
    files = {name: io.BytesIO(content) for name, content in uploads().items()}
    products, sales, stores = (pd.read_csv(files[name]) for name in SAMPLES)
    sales = sales.merge(stores, on="store_id").merge(products.rename(columns={"name": "product"}), on="product_id")
    returns = pd.read_csv(files[MESSY], sep=";", skiprows=2, decimal=",", thousands=".", dtype={"Date": str})
    march, april = (sales[sales.date.str.startswith(month)] for month in ("2026-03", "2026-04"))
    weekends = sales[pd.to_datetime(sales.date).dt.day_of_week >= 5]
    fees = pd.read_csv(files[LONG], dtype=str).fee
    orders = pd.read_excel(files[WORKBOOK], sheet_name="Orders", skiprows=2, engine="calamine")
    assert returns.Amount.max() > 1000
    assert fees.str.contains(".", regex=False).idxmax() > 20_480 and orders.Value.isna().all()
    assert [case.right for case in cases()] == [
        pytest.approx(sales.revenue.sum()),
        best := march.groupby("name").revenue.sum().idxmax(),
        pytest.approx(april[april.name == best].revenue.sum()),
        pytest.approx(sales.query("region == 'South' and category == 'tools'").revenue.sum()),
        pytest.approx(sales[sales.date.between("2026-02-14", "2026-03-03")].revenue.sum()),
        pytest.approx(100 * sales.query("category == 'plants'").revenue.sum() / sales.revenue.sum()),
        list(sales.groupby("name").revenue.sum().sort_values(ascending=False).index),
        sales.groupby("product").units.sum().idxmax(),
        weekends.groupby("category").revenue.sum().idxmax(),
        pytest.approx(100 * april.revenue.sum() / march.revenue.sum() - 100),
        pytest.approx(returns[returns.Date.str[3:5] == "05"].Amount.sum()),
        pytest.approx(fees.astype(float).sum()),
        pytest.approx((orders.Units * orders.Price).sum()),
        None,
        pytest.approx(sales.query("region == 'North' and category != 'tools'").revenue.sum()),
    ]
    plants, south = sales.query("category == 'plants'"), sales.query("region == 'South'")
    tool_days = sales.query("category == 'tools' and units >= 5")[["store_id", "date"]]
    assert tool_days.duplicated().any() and len(plants.merge(tool_days.drop_duplicates())) < len(plants)
    assert [case.right for case in database_cases()] == pytest.approx(
        [
            plants[(plants.region == "North") & plants.date.str.startswith("2026-05")].revenue.sum(),
            plants.merge(tool_days.drop_duplicates()).revenue.sum(),
            south.revenue.sum() - returns[returns.Store.isin(south.name)].Amount.sum(),
            sales.groupby("date").revenue.sum().median(),
        ]
    )
