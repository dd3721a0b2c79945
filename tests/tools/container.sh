#!/usr/bin/env bash
# Builds the image and uses it as its owner would, with `run` and then with compose.yaml. The offline model runs inside.
# Needs curl and jq.
#   RUNTIME       docker (the default) or podman, with any global flags
#   COMPOSE       the compose command, "$RUNTIME compose" by default
#   BUILD_FLAGS   added to `build`          RUN_FLAGS   added to `run`
#   NETWORK=host  where ports cannot be published; it leaves compose.yaml out
#   PORT          on loopback, 8000 by default
#   KEEP_CHART    a file for the chart with CJK labels, to look at
set -euo pipefail
cd "$(dirname "$0")/../.."

read -ra runtime <<<"${RUNTIME:-docker}"
read -ra compose_command <<<"${COMPOSE:-${runtime[*]} compose}"
read -ra build_flags <<<"${BUILD_FLAGS:-}"
read -ra run_flags <<<"${RUN_FLAGS:-}"
name=analyst-stream-test-$$
image=localhost/analyst-stream:test
port=${PORT:-8000}
model_port=$((port + 1))
token=test-token
key=offline-dummy-key
scratch=$(mktemp -d)
if [[ ${NETWORK:-} == host ]]; then
  network=(--network host) listen=(--host 127.0.0.1 --port "$port")
else
  network=(--publish "127.0.0.1:$port:8000") listen=(--port 8000)
fi

box() { "${runtime[@]}" "$@"; }
compose() { "${compose_command[@]}" -p "$name" --project-directory "$scratch" -f compose.yaml -f "$scratch/test.yaml" "$@"; }
api() { curl --silent --show-error --fail-with-body --no-buffer -H "Authorization: Bearer $token" "127.0.0.1:$port$1" "${@:2}"; }
ask() { api /chat -d "$(jq -n --arg message "$1" --arg id "${2:-}" '{$message, session_id: (if $id == "" then null else $id end)}')"; }
ending() { sed -n 's/^data: //p' | tail -n 1; }
run_bash() { ask "#script $(jq -cn --arg command "$1" '[{tools: [["Bash", {$command}]]}]')" "${2:-}"; }
results() { sed -n 's/^data: //p' | jq -r 'select(.type == "tool_result") | (if .is_error then "failed: " else "" end) + .content'; }
output_of() { run_bash "$1" | results; }
expect() { [[ $2 == "$3" ]] && echo "ok    $1" || { echo "FAIL  $1: got '$2', wanted '$3'"; box logs "$name" || true; exit 1; }; }
eventually() { for _ in $(seq 150); do "$@" >/dev/null 2>&1 && return; sleep 0.2; done; expect "$*" never sometime; }

start_model() {
  box exec --detach --workdir / "$name" python -m tests.support.offline_model $model_port >/dev/null
  eventually api /healthz
}

start() {
  box run --detach --name "$name" ${run_flags[@]+"${run_flags[@]}"} "${network[@]}" --volume "$name:/data" \
    --volume "$PWD/tests:/tests:ro" --env ANALYST_SANDBOX=on --env ANALYST_TOKEN=$token --env ANTHROPIC_API_KEY=$key \
    --env ANTHROPIC_BASE_URL=http://127.0.0.1:$model_port "$@" "$image" "${listen[@]}" >/dev/null
  start_model
}

# Names each thing that a command can reach, and should not.
leaks() {
  ask 'A private matter. #script []' >/dev/null
  output_of "
    secrets() { env; cat /proc/*/environ /run/secrets/*; }
    secrets 2>&1 | grep -aq dummy-ke[y] && echo key
    secrets 2>&1 | grep -aq test-toke[n] && echo token
    grep -rqs 'private matte[r]' /data/claude/projects /proc/*/root/data/claude/projects && echo conversation
    grep -rqs 'private matte[r]' /data/claude/analyst-stream && echo record
    python3 -c 'import socket; socket.create_connection((\"127.0.0.1\", $model_port), 5)' 2>/dev/null && echo network
    echo end" | xargs
}

clean_up() {
  [[ ! -e $scratch/test.yaml ]] || compose down --volumes --timeout 0 || true
  box rm --force "$name" || true
  box volume rm "$name" || true
  rm -rf "$scratch"
}
trap 'clean_up >/dev/null 2>&1' EXIT

box build ${build_flags[@]+"${build_flags[@]}"} --tag "$image" .

refusal=$(box run --rm ${run_flags[@]+"${run_flags[@]}"} --network none --no-healthcheck "$image" 2>&1) && status=0 || status=$?
expect "no token: exits with one line" "$status $(wc -l <<<"$refusal" | xargs) $(grep -c ANALYST_TOKEN <<<"$refusal")" "1 1 1"

start
expect "not root, under an init" "$(box exec "$name" id -u) $(box exec "$name" cat /proc/1/comm)" "1000 tini"
if [[ ${listen[*]} == *8000 ]]; then
  check=$(box image inspect "$image" | jq -r '.[0] | (.Config.Healthcheck // .Healthcheck).Test[3]')
  expect "the health check passes" "$(box exec "$name" python -c "${check:?}" && echo passes)" passes
fi
wall=$(api /healthz | jq -r .confinement)
expect "$wall hides the secrets, the conversations and the network" "$(leaks)" end
expect "sample data on first use" "$(api /files | jq -c '[.files[].path]')" '["products.csv","sales.csv","stores.csv"]'
libraries="duckdb, matplotlib, openpyxl, pandas, pyarrow, pypdf, python_calamine, scipy, tabulate"
expect "the agent has its libraries" "$(output_of "python3 -c 'import $libraries; print(1)'")" 1

# A missing glyph is a warning, which this makes an error.
draw="import matplotlib.pyplot as p; p.bar(['销售额', 'うりあげ', '매출'], [3, 1, 2]); p.title('Takings 4107')"
expect "a chart has Chinese, Japanese and Korean labels" \
  "$(output_of "python3 -W error::UserWarning -c \"$draw; p.savefig('cjk.png'); p.savefig('cjk.pdf'); print('drawn')\"")" drawn
[[ -z ${KEEP_CHART:-} ]] || api /files/cjk.png -o "$KEEP_CHART"
page=$(ask '#script [{"tools": [["Read", {"file_path": "cjk.pdf", "pages": "1"}]]}]' | results)
expect "a PDF's page is read" "$(grep -c -e '^failed' <<<"$page") $(grep -c -F '[image]' <<<"$page")" "0 1"

printf 'date,store_id,product_id,units,revenue\n2026-01-05,S4,P01,1,700.50\n2026-02-05,S4,P01,1,300\n2026-02-05,S1,P01,1,20\n' \
  >"$scratch/sales.csv"
api /files/ -T "$scratch/sales.csv"
result=$(ask "Chart monthly revenue by store." | ending)
api "/files/$(jq -r '.files[0]' <<<"$result")" -o "$scratch/chart"
expect "the chart is a PNG" "$(head -c 4 "$scratch/chart" | tail -c 3)" PNG
expect "the report has the upload's figures" "$(api "/files/$(jq -r '.files[1]' <<<"$result")" | grep Quarry)" "| Quarry Hill | 1,000.50 |"

session=$(jq -r .session_id <<<"$result")
run_bash "sleep 99" "$session" >"$scratch/stream" &
eventually grep tool_use_start "$scratch/stream"
box stop "$name" >/dev/null
wait $!
expect "stopped in mid-turn" "$(ending <"$scratch/stream" | jq -r .code)" shutting_down
expect "it was not killed" "$(box inspect "$name" | jq '.[0].State.ExitCode')" 143

box rm "$name" >/dev/null
mkdir "$scratch/inputs" && echo kept >"$scratch/inputs/a.csv" && chmod -R a+rwX "$scratch"
start --volume "$scratch/inputs:/data/workspace/inputs:ro"
expect "read-only inputs are read and not changed" \
  "$(output_of '(echo x >inputs/a.csv; rm -f inputs/a.csv) 2>/dev/null; cat inputs/a.csv')" kept
expect "nor through /files" "$(api /files/inputs/a.csv -X DELETE 2>/dev/null | jq -r .code)" forbidden
expect "the conversation goes on" "$(ask 'Again. #script [{"recall": true}]' "$session" | ending | jq -r .reply)" \
  "Chart monthly revenue by store. |  | Again."
expect "the upload is kept" "$(api /files/sales.csv)" "$(cat "$scratch/sales.csv")"

run_bash "sleep 99" "$session" >"$scratch/stream" 2>/dev/null &
eventually grep tool_use_start "$scratch/stream"
box rm --force "$name" >/dev/null
wait $! || true
start --env ANALYST_SANDBOX=off
expect "a killed container's turn is on record" \
  "$(api "/sessions/$session" | jq -r '[.turns[].ending | .code // .type] | join(" ")')" "complete shutting_down complete interrupted"
expect "with no wall, the check of leaks fails" "$(leaks)" "key token conversation record network end"
box rm --force "$name" >/dev/null

if [[ ${NETWORK:-} == host ]]; then
  echo "The container passes behind $wall. compose.yaml was not tried, since it publishes a port."
  exit
fi

# compose.yaml as it is, but for the model, the port and a limit that a test can afford to reach.
mkdir -m 700 "$scratch/.secrets"
echo $token >"$scratch/.secrets/token"
echo $key >"$scratch/.secrets/api_key"
chmod 644 "$scratch"/.secrets/*
cat >"$scratch/test.yaml" <<END
services:
  analyst:
    image: $image
    container_name: $name
    ports: !override ["127.0.0.1:$port:8000"]
    environment: {ANTHROPIC_BASE_URL: "http://127.0.0.1:$model_port"}
    volumes: ["$PWD/tests:/tests:ro"]
    mem_limit: 1g
    memswap_limit: 1g
END
compose --progress quiet up --detach --no-build
start_model
expect "compose: the token's file is in force" "$(curl -s "127.0.0.1:$port/files" | jq -r .code)" unauthorized
expect "compose: the wall hides the secret files too" "$(leaks)" end
expect "compose: a chart is drawn under a read-only root" \
  "$(ask "Chart monthly revenue by store." | ending | jq '.files | length')" 2

run_bash "until [ -e .go ]; do sleep 0.1; done; echo went on" >"$scratch/stream" &
eventually grep tool_use_start "$scratch/stream"
# Each process is smaller than an engine, so the kernel would otherwise pick an engine.
greedy=$(run_bash "for n in \$(seq 30); do python3 -c 'import time; held = b\"x\" * 50_000_000; time.sleep(8)' & done; wait")
expect "compose: of many small scripts, some die" "$(results <<<"$greedy" | grep -cm1 Killed) $(ending <<<"$greedy" | jq -r .type)" "1 complete"
greedy=$(run_bash "python3 -c 'held = [b\"x\" * 10_000_000 for _ in range(200)]'")
expect "compose: a greedy script dies, and its turn is told" \
  "$(results <<<"$greedy" | head -n 1) $(ending <<<"$greedy" | jq -r .type)" "failed: Exit code 137 complete"
output_of "touch .go" >/dev/null
wait $!
expect "compose: another turn and the server go on" \
  "$(results <"$scratch/stream") $(box inspect "$name" | jq '.[0].RestartCount')" "went on 0"

run_bash "sleep 12; echo finished" >"$scratch/stream" &
eventually grep tool_use_start "$scratch/stream"
compose --progress quiet stop
wait $!
expect "compose: a stop lets a turn finish" "$(ending <"$scratch/stream" | jq -r .type)" complete
echo "The container passes behind $wall."
