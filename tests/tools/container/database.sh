# compose.yaml's profile for PostgreSQL, started as docs/database.md says.

query() { jq -cn --arg sql "$1" --arg file "${2:-}" '["mcp__database__Query", {$sql} + if $file == "" then {} else {save_as: $file} end]'; }

make_checkout
start_with_compose
ask "Hello. #script []" >/dev/null
expect "with no database, there is no tool for one" "$(heard | jq '.tools[].name' | holds Query)" no

recipe database.md "Try it"
start_model
url=$(<"$checkout/.secrets/database_url")
password=${url#*reader:}
password=${password%@*}

printf '%s\n' store_id,rate S1,0.5 S4,2 | api /files/rates.csv -T -
api /files/ -T tests/tools/container/commission.py
api /files/sales.csv -X DELETE # so that the figure can come only from the database
turn=$(use_tools "$(query "select store_id, sum(revenue) as revenue from sales group by 1" revenue.parquet)" \
  '["Bash", {"command": "python3 commission.py"}]')
folder=out/$(ending <<<"$turn" | jq -r .session_id)
expect "the model is told the schema" "$(heard | jq '.messages[0]' | lacks "sales.*revenue numeric")" nothing
expect "a table there is joined to an upload, behind $(api /healthz | jq -r .confinement)" "$(results <<<"$turn" | tail -n 1)" \
  "$(awk -F, '$2 == "S1" { sum += $5 * 0.5 } $2 == "S4" { sum += $5 * 2 } END { printf "%.3f", sum }' workspace/sales.csv)"
expect "the rows and the chart are its files" \
  "$(ending <<<"$turn" | jq -r '.files[]' | sort | xargs)" "$folder/commission.png $folder/revenue.parquet"
expect "the chart is a PNG" "$(kind_of "$folder/commission.png")" PNG
expect "a write is refused" "$(use_tools "$(query "delete from sales")" | results | holds '^failed')" yes

expect "the wall still hides the other secrets" "$(leaks)" end
# It looks while a query runs, since that query's process has the URL.
use_tools "$(query "select pg_sleep(8)")" >/dev/null &
is_querying() { box exec "$name" sh -c 'grep -qs psycop[g] /proc/[0-9]*/maps'; }
eventually is_querying
expect "no command can read the URL" "$(output_of "
  { env; cat /proc/*/environ /proc/*/cmdline /run/secrets/database_url; grep -rh reader: /tmp /data; } 2>&1 |
    grep -ac ${password%?}[${password: -1}]; true")" 0
expect "nor reach the database" \
  "$(output_of "python3 -c 'import socket; socket.socket()'" | holds '^failed')" yes
wait $!
expect "the password is not with the model, in the log or on the volume" \
  "$({ model_requests; box logs "$name" 2>&1; box exec "$name" tar -cC /data . 2>/dev/null || true; } | holds "$password")" no
