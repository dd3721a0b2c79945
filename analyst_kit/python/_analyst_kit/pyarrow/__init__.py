"""Defaults for pyarrow, through which pandas reads Parquet, Feather and ORC."""
