"""Which module reads which file."""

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
ENDINGS = {module: tuple(endings.split()) for module, endings in EXTENSIONS.items()}


def format_of(name: str) -> str | None:
    name = name.lower()
    return next((module for module in ENDINGS if name.endswith(ENDINGS[module])), None)
