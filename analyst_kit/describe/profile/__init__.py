"""The profile of a table: what its columns hold, what is doubtful, and how to read it.

Each format gives its rows as `batches`. A `tally` for each column counts the distinct values of a
batch, and sorts them into `shapes`. It keeps only counts, bounds and a few values, so memory does
not grow with the file. `columns`, `numbers` and `dates` draw the conclusions, and `odd_rows` finds
totals and second headers. `table` runs it all, and `options` advises on reading.

Never hand Arrow a Python value: it would import pandas, which takes longer than a small profile.
"""
