# compose.yaml's profile for PostgreSQL, started as docs/database.md says.

make_checkout
start_with_compose
ask "Hello. #script []" >/dev/null
expect "with no database, there is no tool for one" "$(heard | jq '.tools[].name' | holds Query)" no

recipe database.md "With compose"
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

saved=$(ask "Save a script, weekly.py, that charts the last full week's revenue by store from the database, and run it." |
  ending | jq -r '.files[] | select(endswith(".py"))')
api "/files/$saved" | api /files/reports/weekly.py -T -
as_owner "insert into sales values ('2030-01-06', 'S3', 'P01', 1, 4321.09)"
report=$(ask "Run reports/weekly.py." | ending)
expect "a saved report gets today's figure in a new conversation" "$(jq -r .reply <<<"$report" | holds 4,321.09)" yes
expect "and draws today's chart" "$(kind_of "$(jq -r '.files[] | select(endswith("2030-01-06.png"))' <<<"$report")")" PNG

expect "the sandbox still hides the other secrets" "$(leaks)" end
# It looks while a query runs, since then a worker has the URL as well as the helper.
use_tools "$(query "select pg_sleep(8)")" >/dev/null &
is_querying() { [[ $(as_owner "select count(*) from pg_stat_activity where wait_event = 'PgSleep'") == 1 ]]; }
eventually is_querying
expect "no command can read the URL" "$(output_of "
  { env; cat /proc/*/environ /proc/*/cmdline /run/secrets/database_url; grep -rh reader: /tmp /data; } 2>&1 |
    grep -ac ${password%?}[${password: -1}]; true")" 0
expect "nor reach the database" \
  "$(output_of "python3 -c 'import socket; socket.socket()'" | holds '^failed')" yes
wait $!
expect "the password is not with the model, in the log or on the volume" \
  "$({ model_requests; box logs "$name" 2>&1; box exec "$name" tar -cC /data . 2>/dev/null || true; } | holds "$password")" no
