# The recipes of docs/upkeep.md to upgrade and to go back, each with conversations, results and approvals stored.

# The version's number can be the same in two commits, so the code itself is compared.
expect_the_checkouts_code() {
  expect "$1" "$(box exec "$name" sh -c 'cat /opt/venv/lib/*/site-packages/service.py' | cksum)" "$(cksum <"$checkout/service.py")"
}
turns_of() { api "/sessions/$1" | jq -S .turns; }
recall() { ask "$1 #script [{\"recall\": true}]" "$2" | ending | jq -r .reply; }

make_checkout
git -C "$checkout" reset --quiet --hard HEAD~
start_with_compose
recipe database.md "With compose"
start_model
expect_the_checkouts_code "the old version runs"
charted=$(ask "Chart monthly revenue by store." | ending | jq -r .session_id)
chart=$(api "/files/out/$charted/revenue.png" | cksum)
turns=$(turns_of "$charted")
read -r session approval < <(ask_first 'mkdir -p $OUT; echo once >>$OUT/ran.txt; cat $OUT/ran.txt')
with_rows=$(use_tools "$(query "select * from sales" rows.parquet)" | ending | jq -r .session_id)
read -r querying its_approval < <(ask_first_to_use "$(query "select count(*) from sales" count.parquet)")
sales=$(($(wc -l <workspace/sales.csv) - 1))

recipe upkeep.md Upgrading
start_model
expect "the checkout is upgraded" "$(git -C "$checkout" log -1 --format=%s)" after
expect_the_checkouts_code "the new version runs"
expect "the conversations are listed" "$(api /sessions | jq '.sessions | length')" 4
expect "a history reads the same" "$(turns_of "$charted")" "$turns"
expect "a follow-up has the earlier turn" "$(recall Again. "$charted")" "Chart monthly revenue by store. | Again."
expect "an old chart is downloaded" "$(api "/files/out/$charted/revenue.png" | cksum)" "$chart"
report=out/$charted/report.md
edit='[{"tools": [["Read", {"file_path": "$OUT/report.md"}]]},
  {"tools": [["Edit", {"file_path": "$OUT/report.md", "old_string": "Revenue by", "new_string": "Takings by"}]]},
  {"tools": [["Bash", {"command": "sed -i s/store/shop/ $OUT/report.md"}]]}]'
expect "its conversation edits an old report" \
  "$(ask "Reword it. #script $edit" "$charted" | ending | jq -r '.files[]') $(api "/files/$report" | sed -n 1p)" "$report # Takings by shop"

expect "the old version's approval is pending" "$(api "/sessions/$session" | jq -r .approval.approval_id)" "$approval"
expect "a yes runs it" "$(say_yes "$session" "$approval" | results)" once
expect "a second yes does not" "$(say_yes "$session" "$approval" 2>/dev/null | jq -r .code)" stale_approval

turn=$(say_yes "$querying" "$its_approval")
expect "a yes runs the old version's pending Query" \
  "$(results <<<"$turn" | sed -n 2p) $(ending <<<"$turn" | jq -r '.files[]')" "$sales out/$querying/count.parquet"
compare="python3 -c \"import pandas; from analyst_database import query
print(len(pandas.read_parquet('\$OUT/rows.parquet')), len(query('table sales')))\""
expect "a follow-up reads the old version's saved rows, and queries again" \
  "$(run_bash "$compare" "$with_rows" | results)" "$sales $sales"
expect "describe reads those rows" "$(run_bash 'describe $OUT/rows.parquet' "$with_rows" | results | holds revenue)" yes

newer=$(ask "Chart monthly revenue by store." | ending | jq -r .session_id)
turns=$(turns_of "$newer")
read -r session approval < <(ask_first "echo back")

recipe upkeep.md Upgrading 2
start_model
expect "the checkout is back" "$(git -C "$checkout" log -1 --format=%s)" before
expect_the_checkouts_code "the old version runs again"
expect "it reads the new version's history" "$(turns_of "$newer")" "$turns"
expect "it follows that up" "$(recall Again. "$newer")" "Chart monthly revenue by store. | Again."
expect "and a conversation that both have had" "$(recall Back. "$charted")" "Chart monthly revenue by store. | Again. | Reword it. | Back."
expect "it serves the new version's chart" "$(kind_of "out/$newer/revenue.png")" PNG
expect "it runs the new version's approval" "$(say_yes "$session" "$approval" | results)" back
