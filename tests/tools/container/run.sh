# The image, with `build` and `run` alone.

build_image
refusal=$(box run --rm ${run_flags[@]+"${run_flags[@]}"} --network none --no-healthcheck "$image" 2>&1) && status=0 || status=$?
expect "no token: exits with one line" "$status $(wc -l <<<"$refusal" | xargs) $(grep -c ANALYST_TOKEN <<<"$refusal")" "1 1 1"

began=$SECONDS
start
expect "not root, under an init" "$(box exec "$name" id -u) $(box exec "$name" cat /proc/1/comm)" "1000 tini"
if [[ ${NETWORK:-} != host || $port == 8000 ]]; then
  answered=$SECONDS
  is_healthy() { [[ $(inspect .State.Health.Status) == healthy ]]; }
  eventually is_healthy
  limit=$((answered - began < 10 ? 7 : 20)) # a busy machine's start outlasts the quick checks
  expect "healthy within $limit s of answering, which took $((answered - began)) s" "$((SECONDS - answered < limit))" 1
fi
expect "sample data on first use" "$(api /files | jq -c '[.files[].path]')" '["products.csv","sales.csv","stores.csv"]'
expect "the libraries are compiled, and have no tests of their own" \
  "$(box exec "$name" sh -c 'cd /opt/venv/lib/*/site-packages && ls -d pandas/tests pandas/core/__pycache__ 2>/dev/null')" \
  pandas/core/__pycache__
try_the_work

begin_bash "sleep 99" "$session"
box stop "$name" >/dev/null
wait $!
expect "stopped in mid-turn" "$(ending <"$scratch/stream" | jq -r .code)" shutting_down
expect "it was not killed" "$(inspect .State.ExitCode)" 143

box rm "$name" >/dev/null
mkdir "$scratch/inputs" && echo kept >"$scratch/inputs/a.csv" && chmod -R a+rwX "$scratch/inputs"
start --volume "$scratch/inputs:/data/workspace/inputs:ro"
expect "a read-only mount is read" "$(output_of "cat inputs/a.csv")" kept
expect "it is not changed through /files" "$(api /files/inputs/a.csv -X DELETE 2>/dev/null | jq -r .code)" forbidden
expect "the conversation goes on" "$(ask 'Again. #script [{"recall": true}]' "$session" | ending | jq -r .reply)" \
  "Chart monthly revenue by store. |  | Again."
expect "the upload is kept" "$(api /files/sales.csv)" "$(cat "$scratch/sales.csv")"

begin_bash "sleep 99" "$session" 2>/dev/null
box rm --force "$name" >/dev/null
wait $! || true
start --env ANALYST_SANDBOX=off
expect "a killed container's turn is on record" \
  "$(api "/sessions/$session" | jq -r '[.turns[].ending | .code // .type] | join(" ")')" "complete shutting_down complete interrupted"
expect "with no sandbox, the check of leaks fails" "$(leaks)" "key token conversation record network end"
box rm --force "$name" >/dev/null

read -ra log_flags <<<"$(printed upkeep.md "Bound Docker's log")"
start "${log_flags[@]}"
expect "the log is bounded" "$(inspect '.HostConfig.LogConfig.Config["max-size"]')" 20m
history=$(api "/sessions/$session")
recipe upkeep.md "With docker alone"
recipe upkeep.md "With docker alone" 2
box rm --force "$name" >/dev/null
volume=$name-restored start
expect "a restored volume has the conversation and the upload" \
  "$(api "/sessions/$session")$(api /files/sales.csv)" "$history$(cat "$scratch/sales.csv")"
