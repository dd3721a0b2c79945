"""An agent's script that joins a query's rows to an upload."""

import os
from pathlib import Path

import pandas as pd

out = Path(os.environ["OUT"])
stores = pd.read_parquet(out / "revenue.parquet").merge(pd.read_csv("rates.csv")).set_index("store_id")
commission = stores.revenue.astype(float) * stores.rate
commission.plot.bar().figure.savefig(out / "commission.png")
print(f"{commission.sum():.3f}")
