"""Maps a file's extension to the module that reads the format."""

EXTENSIONS = {
    "text_table": ".csv .tsv .tab .psv .txt .csv.gz .tsv.gz .csv.bz2 .csv.xz",
    "json_text": ".json .jsonl .ndjson .geojson .json.gz .jsonl.gz .ndjson.gz",
    "script": ".py",
    "sqlite": ".sqlite .sqlite3 .db .db3",
    "archive": ".zip .tar .tgz .tbz2 .txz .tar.gz .tar.bz2 .tar.xz",
    "workbook": ".xlsx .xlsm .xlsb .xls .ods",
    "parquet": ".parquet .parq .pq",
    "duck": ".duckdb .ddb",
    "pdf": ".pdf",
}
WITH_PROFILES = ("text_table", "workbook", "parquet", "sqlite")
ENDINGS = {module: tuple(endings.split()) for module, endings in EXTENSIONS.items()}


def format_of(name: str) -> str | None:
    """Return the name of the module that reads this file, or None for an unknown extension."""
    name = name.lower()
    return next((module for module in ENDINGS if name.endswith(ENDINGS[module])), None)
