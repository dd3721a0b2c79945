# The image, with `build` and `run` alone.

read -ra build_flags <<<"${BUILD_FLAGS:-}"
read -ra run_flags <<<"${RUN_FLAGS:-}"
token=test-token
if [[ ${NETWORK:-} == host ]]; then
  network=(--network host) listen=(--host 127.0.0.1 --port "$port")
else
  network=(--publish "127.0.0.1:$port:8000") listen=(--port 8000)
fi

start() {
  box run --detach --name "$name" ${run_flags[@]+"${run_flags[@]}"} "${network[@]}" --volume "${volume:-$name}:/data" \
    --volume "$PWD/tests:/tests:ro" --env ANALYST_SANDBOX=on --env ANALYST_TOKEN=$token --env ANTHROPIC_API_KEY \
    --env ANTHROPIC_BASE_URL=http://127.0.0.1:$model_port "$@" "$image" "${listen[@]}" >/dev/null
  start_model
}

quietly box build ${build_flags[@]+"${build_flags[@]}"} --tag "$image" .

refusal=$(box run --rm ${run_flags[@]+"${run_flags[@]}"} --network none --no-healthcheck "$image" 2>&1) && status=0 || status=$?
expect "no token: exits with one line" "$status $(wc -l <<<"$refusal" | xargs) $(grep -c ANALYST_TOKEN <<<"$refusal")" "1 1 1"

start
expect "not root, under an init" "$(box exec "$name" id -u) $(box exec "$name" cat /proc/1/comm)" "1000 tini"
if [[ ${listen[*]} == *8000 ]]; then
  answered=$SECONDS
  is_healthy() { [[ $(inspect .State.Health.Status) == healthy ]]; }
  eventually is_healthy
  expect "healthy soon after it answers" "$((SECONDS - answered < 5))" 1
fi
wall=$(api /healthz | jq -r .confinement)
expect "$wall hides the secrets, the conversations and the network" "$(leaks)" end
expect "sample data on first use" "$(api /files | jq -c '[.files[].path]')" '["products.csv","sales.csv","stores.csv"]'
libraries="duckdb, jinja2, lxml.etree, matplotlib.testing, numpy.testing, openpyxl, pandas._testing, pyarrow.parquet, pypdf"
libraries+=", python_calamine, scipy.stats, seaborn, statsmodels.api, statsmodels.formula.api, tabulate"
expect "the agent has its libraries" "$(output_of "python3 -c 'import $libraries; print(1)'")" 1
expect "they are compiled, and have no tests of their own" \
  "$(box exec "$name" sh -c 'cd /opt/venv/lib/*/site-packages && ls -d pandas/tests pandas/core/__pycache__ 2>/dev/null')" \
  pandas/core/__pycache__
expect "the agent has its programs" "$(output_of 'type -P bzip2 file jq sqlite3 unzip xz zip | wc -l')" 7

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
begin_bash "sleep 99" "$session"
box stop "$name" >/dev/null
wait $!
expect "stopped in mid-turn" "$(ending <"$scratch/stream" | jq -r .code)" shutting_down
expect "it was not killed" "$(inspect .State.ExitCode)" 143

box rm "$name" >/dev/null
mkdir "$scratch/inputs" && echo kept >"$scratch/inputs/a.csv" && chmod -R a+rwX "$scratch/inputs"
start --volume "$scratch/inputs:/data/workspace/inputs:ro"
expect "read-only inputs are read and not changed" \
  "$(output_of '(echo x >inputs/a.csv; rm -f inputs/a.csv) 2>/dev/null; cat inputs/a.csv')" kept
expect "nor through /files" "$(api /files/inputs/a.csv -X DELETE 2>/dev/null | jq -r .code)" forbidden
expect "the conversation goes on" "$(ask 'Again. #script [{"recall": true}]' "$session" | ending | jq -r .reply)" \
  "Chart monthly revenue by store. |  | Again."
expect "the upload is kept" "$(api /files/sales.csv)" "$(cat "$scratch/sales.csv")"

begin_bash "sleep 99" "$session" 2>/dev/null
box rm --force "$name" >/dev/null
wait $! || true
start --env ANALYST_SANDBOX=off
expect "a killed container's turn is on record" \
  "$(api "/sessions/$session" | jq -r '[.turns[].ending | .code // .type] | join(" ")')" "complete shutting_down complete interrupted"
expect "with no wall, the check of leaks fails" "$(leaks)" "key token conversation record network end"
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
