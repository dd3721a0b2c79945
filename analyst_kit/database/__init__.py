"""The program behind the Query tool. It runs outside the wall, as `python -I <this folder>`.

It reads one line of JSON, with `url`, `seconds`, `sql` and `output`. With a null `sql` it reads the
schema. `output`, unless null, is the descriptor of an empty file, which gets all rows as Parquet.
Closing its input cancels the query.

It prints one line of JSON, with `text`. A schema also has `entries`, and a failure has `problem`.
"""
