"""Evaluates each expression of a JSON list on standard input, and prints a JSON list of what came of them."""

import io
import json
import sys
import warnings
from contextlib import redirect_stderr

import duckdb
import pandas

CAUTIONS = "_analyst_kit.cautions"


def ask(query):
    return [list(row) for row in duckdb.sql(query).fetchall()]


def outcome_of(expression):
    if CAUTIONS in sys.modules:
        sys.modules[CAUTIONS].printed.clear()
    result = error = None
    with warnings.catch_warnings(record=True) as caught, redirect_stderr(io.StringIO()) as said:
        warnings.simplefilter("always")
        try:
            result = eval(compile(expression, "script.py", "eval"), {"ask": ask, "duckdb": duckdb, "pandas": pandas})
        except Exception as raised:
            error = f"{type(raised).__name__}: {str(raised).splitlines()[0]}"
    warned = [f"{each.filename}: {each.category.__name__}: {each.message}" for each in caught]
    return {"result": result, "error": error, "warnings": warned, "caution": said.getvalue()}


if __name__ == "__main__":
    print(json.dumps([outcome_of(expression) for expression in json.load(sys.stdin)], default=str))
