"""A call of `read_csv` or `read_json`, and what its options leave for DuckDB to guess."""

from __future__ import annotations

from typing import Any, NamedTuple

from .quoting import Options, literal, trailing_arguments

# With any of these, the script has chosen the types or how to find them.
OWN_TYPING = {"all_varchar", "auto_detect", "auto_type_candidates", "columns", "sample_size"}
# Values that only restate the default.
AS_IF_NOT_GIVEN = {"all_varchar": ("false", "0"), "auto_detect": ("true", "1")}
# These options add columns that do not come from the file's contents.
NOT_OF_THE_FILE = {"filename", "hive_partitioning", "hive_types", "hive_types_autocast"}
FILES_TO_SAMPLE = {"csv": "files_to_sniff", "json": "maximum_sample_files"}
LINE_SIZES = {"buffer_size", "max_line_size", "maximum_line_size"}
# Each sniff of a compressed file unpacks one buffer, so use the smallest that holds any line.
SMALL_BUFFER = {"buffer_size": str(2 << 20)}


class ReaderCall(NamedTuple):
    """A call of `read_csv` or `read_json`: its files and the script's options, both as SQL."""

    kind: str  # csv or json
    files: str
    given: Options

    def chosen_options(self) -> Options:
        """Return the script's options, less any that restate the default or add columns."""
        return {
            name: value
            for name, value in self.given.items()
            if value.lower().strip("'") not in AS_IF_NOT_GIVEN.get(name, ())
            and name not in NOT_OF_THE_FILE
        }

    def guesses_layout(self) -> bool:
        """Return whether this call leaves DuckDB to guess a CSV file's separator and header."""
        return self.kind == "csv" and "auto_detect" not in self.chosen_options()

    def lacks_quote(self) -> bool:
        """Return whether this call leaves DuckDB to guess a CSV file's quote character."""
        return self.guesses_layout() and "quote" not in self.given

    def lacks_types(self) -> bool:
        """Return whether this call leaves DuckDB to guess the types from its default sample."""
        return not self.chosen_options().keys() & OWN_TYPING

    def full_scan_options(self) -> Options:
        """Return the options that make DuckDB sample every row, and take `"` as the quote.

        That is slow, so it is kept for files that cannot be inspected beforehand.
        """
        quote = {"quote": literal('"')} if self.lacks_quote() else {}
        sample = {"sample_size": "-1", FILES_TO_SAMPLE[self.kind]: "-1"}
        return self.not_given({**quote, **(sample if self.lacks_types() else {})})

    def not_given(self, options: Options) -> Options:
        """Return `options` without those that the script has set."""
        return {name: value for name, value in options.items() if name not in self.given}

    def columns(self, cursor: Any, options: Options) -> dict[str, Any]:
        """Return the name and type of each column, as DuckDB guesses them with these options."""
        table = cursor.sql(f"FROM {self.sql(options)}")
        return dict(zip(table.columns, table.types, strict=True))

    def sql(self, options: Options, function: str = "read") -> str:
        """Return the SQL that reads the files for inspection, with `options` over the script's."""
        buffer = SMALL_BUFFER if self.kind == "csv" and not LINE_SIZES & self.given.keys() else {}
        options = {**buffer, **self.given, "hive_partitioning": "false", **options}
        return f"{function}_{self.kind}({self.files}{trailing_arguments(options)})"


def rows(cursor: Any, query: str) -> list[Any]:
    return list(cursor.execute(query).fetchall())
