# The compose recipes of docs/upkeep.md, but for upgrading.

make_checkout
start_with_compose
expect "the log is bounded" "$(inspect '.HostConfig.LogConfig.Config["max-size"]')" 20m

charted=$(ask "Chart monthly revenue by store." | ending)
session=$(jq -r .session_id <<<"$charted")
chart=/files/$(jq -r '.files[0]' <<<"$charted")
checksum=$(api "$chart" | cksum)
recipe upkeep.md "Spend per day"
recipe upkeep.md "Spend per day" 2
expect "the day's spend is summed" "$(cut -c 13- "$scratch/said")" "1 turns  \$$(jq .total_cost_usd <<<"$charted")"

read -r asking approval < <(ask_first "echo approved")
api /files/stores.csv -X DELETE
begin_bash "sleep 99" "$session"
recipe upkeep.md "With compose"
api "/sessions/$session/stop" -X POST >/dev/null
wait $!
api /files/later.txt -X PUT -d "after the backup"
recipe upkeep.md "With compose" 2
start_model
expect "a restore has the backup's files, and no others" \
  "$(api "$chart" | cksum) $(api /files | jq -c '[.files[].path | select(startswith("out/") | not)]')" \
  "$checksum "'["products.csv","sales.csv"]'
expect "the turn that was running is interrupted" \
  "$(api "/sessions/$session" | jq -r '[.turns[].ending | .code // .type] | join(" ")')" "complete interrupted"
expect "a restored approval runs" "$(say_yes "$asking" "$approval" | results)" approved

recipe upkeep.md "Change the token or the key"
start_model
expect "the old token is refused" "$(api /files 2>/dev/null | jq -r .code)" unauthorized
token=$(<"$checkout/.secrets/token")
expect "with the new one, a conversation goes on" "$(run_bash "echo again" "$session" | results)" again

ANTHROPIC_API_KEY=another-dummy-key recipe upkeep.md "Change the token or the key" 2
engines_have_it() { box exec "$name" sh -c 'grep -qs "ANTHROPIC_API_KEY=another-dummy-ke[y]" /proc/[0-9]*/environ'; }
eventually engines_have_it
echo "ok    the engines have the new key"

# Another machine has the checkout, its secrets and the backup, and no container or volume.
remove_containers
recipe upkeep.md "With compose" 2
start_model
expect "a restore from nothing has the conversations" "$(api /sessions | jq '.sessions | length')" 2
