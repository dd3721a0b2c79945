"""The database helper, which runs queries for scripts and the Query tool, and reads the schema.

Each server runs one helper, outside the sandbox, as `python -I <this folder>`. The helper queues
queries, and forks a worker for each. Only the workers connect to the database.

Starting. The helper reads a line of JSON on its standard input, with `url`, `seconds` (the time
limit), `at_once`, and the numbers of two descriptors that it has inherited:

    listener   a listening Unix socket, to which each command has a connection
    channel    one end of a socket pair, whose other end only the server has

The server keeps both descriptors open, so requests that arrive while a helper is being replaced
wait for the next helper. When the server's end of `channel` closes, the helper removes the
listener's path and exits. A worker cancels its query when the helper has gone.

Reports. The helper prints an empty line each second, so that the server can tell if it freezes.
A worker prints a JSON string: the reason if the database is unreachable, or "" if it was reached.

Channels. The server's socket pair is a channel, and so is each connection to the listener. Closing
a channel cancels its queries. To ask for a query, send one byte on a channel, along with one end of
a new Unix stream socket pair, the query's link. Anything else closes the channel. The byte is:

    r   all rows, for a script's DataFrame
    t   the entries of some tables, for `describe --database`
    p   a preview: the row count, the columns and the first rows
    f   a preview, with all rows saved as Parquet in an empty file, sent as a second descriptor
    s   the schema, which skips the queue

A command may ask only for `r` and `t`.

Links. Everything else about a query travels on its link, so threads and forks can share a channel:

    1. The helper sends `w`: wait. To a command with too many queries it sends `b`: ask again later.
    2. When the query's turn comes, its worker sends `g`: go.
    3. The client sends a line of JSON, with `sql`, which is null for the schema. For `t` it
       holds parts of tables' names, one on each line.
    4. The worker sends a line of JSON, a `replies.Reply`, which has `problem` if the query failed.
    5. For `r`, unless it failed, the worker sends the rows as an Arrow stream.

Closing the link, or sending on it out of turn, cancels the query. If the link closes with no reply,
the helper or the worker has died.
"""
