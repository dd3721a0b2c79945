# compose.yaml: its guards, its limits, and the analyst's work under them.

make_checkout
start_with_compose
expect "the token's file is in force" "$(curl -s "127.0.0.1:$port/files" | jq -r .code)" unauthorized
expect "it has no capabilities and a read-only root" \
  "$(box exec "$name" grep CapBnd /proc/1/status | cut -f 2) $(inspect .HostConfig.ReadonlyRootfs)" "0000000000000000 true"
try_the_work

api /files/ -T tests/tools/container/spill.py
output_of "python3 spill.py 1 2" >"$scratch/first" &
output_of "python3 spill.py 2 1" >"$scratch/second"
wait $!
expect "two DuckDB spills at once, under the memory limit" \
  "$(cat "$scratch/first" "$scratch/second" | xargs)" "spilled, 0 rows wrong spilled, 0 rows wrong"

# From here on, a limit that a test can afford to reach.
box update --memory 1g --memory-swap 1g "$name" >/dev/null
begin_bash "until [ -e go ]; do sleep 0.1; done; echo went on"
# Each process is smaller than an engine, so the kernel would otherwise pick an engine.
greedy=$(run_bash "for n in \$(seq 30); do python3 -c 'import time; held = b\"x\" * 50_000_000; time.sleep(8)' & done; wait")
expect "of many small scripts, some die" "$(results <<<"$greedy" | grep -cm1 Killed) $(ending <<<"$greedy" | jq -r .type)" "1 complete"
greedy=$(run_bash "python3 -c 'held = [b\"x\" * 10_000_000 for _ in range(200)]'")
expect "a greedy script dies, and its turn is told" \
  "$(results <<<"$greedy" | head -n 1) $(ending <<<"$greedy" | jq -r .type)" "failed: Exit code 137 complete"
api /files/go -X PUT -d now
wait $!
expect "another turn and the server go on" \
  "$(results <"$scratch/stream") $(inspect .RestartCount)" "went on 0"

check_seconds='.State.Health.Log[-1] | [.End, .Start] | map(.[:19] + "Z" | fromdate) | .[0] - .[1]'
checks_are_slow() { (($(inspect "$check_seconds") >= 14)); }
eventually checks_are_slow
expect "the health check has slowed down, and passes" "$(inspect .State.Health.Status)" healthy

begin_bash "sleep 12; echo finished"
quietly compose stop
wait $!
expect "a stop lets a turn finish" "$(ending <"$scratch/stream" | jq -r .type)" complete
