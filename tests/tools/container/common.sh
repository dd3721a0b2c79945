# What the parts share: the runtime, a client of the service, and the docs' recipes.

read -ra runtime <<<"${RUNTIME:-docker}"
read -ra compose_command <<<"${COMPOSE:-${runtime[*]} compose}"
read -ra build_flags <<<"${BUILD_FLAGS:-}"
read -ra run_flags <<<"${RUN_FLAGS:-}"
project=$PWD
name=analyst-stream-test-$$
image=localhost/analyst-stream:test
port=${PORT:-8000}
model_port=$((port + 1))
scratch=$(mktemp -d)
checkout=$scratch/checkout
# The recipes read these, and must meet neither a real key nor a real deployment.
export ANTHROPIC_API_KEY=offline-dummy-key COMPOSE_PROJECT_NAME=$name COMPOSE_FILE=$checkout/compose.yaml:$scratch/test.yaml
unset DATABASE_URL_FILE COMPOSE_PROFILES

box() { command "${runtime[@]}" "$@"; }
compose() { command "${compose_command[@]}" "$@"; }
inspect() { box inspect "$name" | jq -r ".[0] | $1"; }
quietly() { "$@" >"$scratch/said" 2>&1 || { cat "$scratch/said"; return 1; }; }
api() { curl --silent --show-error --fail-with-body --no-buffer -H "Authorization: Bearer $token" "127.0.0.1:$port$1" "${@:2}"; }
ask() { api /chat -d "$(jq -n --arg message "$1" --arg id "${2:-}" '{$message, session_id: (if $id == "" then null else $id end)}')"; }
ending() { sed -n 's/^data: //p' | tail -n 1; }
script() { echo "#script $(jq -cn --arg command "$1" '[{tools: [["Bash", {$command}]]}]')"; }
run_bash() { ask "$(script "$1")" "${2:-}"; }
use_tools() { ask "#script $(printf '%s\n' "$@" | jq -cs 'map({tools: [.]})')"; }
query() { jq -cn --arg sql "$1" --arg file "${2:-}" '["mcp__database__Query", {$sql} + if $file == "" then {} else {save_as: $file} end]'; }
as_owner() { compose exec -T database psql -XAtq -U postgres shop -c "$1"; }
results() { sed -n 's/^data: //p' | jq -r 'select(.type == "tool_result") | (if .is_error then "failed: " else "" end) + .content'; }
output_of() { run_bash "$1" | results; }
kind_of() { api "/files/$1" -o "$scratch/download" && head -c 4 "$scratch/download" | tail -c 3; }
model_requests() { box exec "$name" python -c "import urllib.request as web; print(web.urlopen('http://127.0.0.1:$model_port/requests').read().decode())"; }
heard() { model_requests | jq '.[-1]'; }
holds() { grep -a -e "$1" >/dev/null && echo yes || echo no; }
expect() { [[ $2 == "$3" ]] && echo "ok    $1" || { echo "FAIL  $1: got '$2', wanted '$3'"; box logs "$name" || true; exit 1; }; }
eventually() { for _ in $(seq 150); do "$@" >/dev/null 2>&1 && return; sleep 0.2; done; expect "$*" never sometime; }

# Prints the first of these patterns that its input lacks, or "nothing".
lacks() {
  local text pattern
  text=$(cat)
  for pattern; do
    grep -q -e "$pattern" <<<"$text" || { echo "$pattern, in $text"; return; }
  done
  echo nothing
}

# Returns once the command has been called. Its turn goes on as the job $!, into $scratch/stream.
begin_bash() {
  rm -f "$scratch/stream" # the job may empty an earlier turn's only after grep has read it
  run_bash "$@" >"$scratch/stream" &
  eventually grep tool_use_start "$scratch/stream"
}

start_model() {
  box exec --detach --workdir / "$name" python -m tests.support.offline_model $model_port >/dev/null
  eventually api /healthz
}

build_image() { quietly box build ${build_flags[@]+"${build_flags[@]}"} --tag "$image" .; }

# Starts the image with `run`, and with these flags too.
start() {
  local network=(--publish "127.0.0.1:$port:8000") listen=(--port 8000)
  if [[ ${NETWORK:-} == host ]]; then
    network=(--network host) listen=(--host 127.0.0.1 --port "$port")
  fi
  token=test-token
  box run --detach --name "$name" ${run_flags[@]+"${run_flags[@]}"} "${network[@]}" --volume "${volume:-$name}:/data" \
    --volume "$project/tests:/tests:ro" --env ANALYST_TOKEN=$token --env ANTHROPIC_API_KEY \
    --env ANTHROPIC_BASE_URL=http://127.0.0.1:$model_port "$@" "$image" "${listen[@]}" >/dev/null
  start_model
}

# Names each thing that a command can reach, and should not.
leaks() {
  ask 'A private matter. #script []' >/dev/null
  output_of "
    secrets() { env; cat /proc/*/environ /run/secrets/*; }
    secrets 2>&1 | grep -aq dummy-ke[y] && echo key
    secrets 2>&1 | grep -aq ${token%?}[${token: -1}] && echo token
    grep -rqs 'private matte[r]' /data/claude/projects /proc/*/root/data/claude/projects && echo conversation
    grep -rqs 'private matte[r]' /data/claude/analyst-stream && echo record
    python3 -c 'import socket; socket.create_connection((\"127.0.0.1\", $model_port), 5)' 2>/dev/null && echo network
    echo end" | xargs
}

# Prints the id of a new conversation whose tool call waits for a yes, and then the approval's.
ask_first_to_use() {
  api /chat -d "$(jq -n --arg message "#script [{\"tools\": [$1]}]" '{$message, mode: "approve"}')" | ending |
    jq -r '"\(.session_id) \(.approval.approval_id)"'
}
ask_first() { ask_first_to_use "$(jq -cn --arg command "$1" '["Bash", {$command}]')"; }
say_yes() { api /chat -d "$(jq -n --arg session_id "$1" --arg approve "$2" '{$session_id, $approve}')"; }

# Prints a code block: the page, the heading above it, and which one after that heading. Its names are changed to the test's.
printed() {
  awk -v heading="$2" -v wanted="${3:-1}" '
    /^#+ / && substr($0, index($0, " ") + 1) == heading { below = 1 }
    below && /^```/ { fences++; next }
    fences == 2 * wanted - 1 { print; found = 1 }
    END { exit !found }' "$project/docs/$1" |
    sed -e "s|localhost:8000|127.0.0.1:$port|" -e "s|tar analyst-stream|tar $image|" \
      -e "s|docker exec analyst|docker exec $name|" -e "s|-v restored:|-v $name-restored:|"
}

# Runs that block in the checkout, and stops at its first failure.
recipe() {
  local code
  code=$(printed "$@")
  mkdir -p "$checkout"
  set +e
  (
    set -e
    docker() { if [[ $1 == compose ]]; then compose "${@:2}"; else box "$@"; fi; }
    cd "$checkout"
    eval "$code"
  ) </dev/null >"$scratch/said" 2>&1
  local status=$?
  set -e
  # tar's status is 1 for a file that changed as it was read.
  [[ $status == 1 && $code == *"tar -cz"* ]] && grep -q "changed as we read it" "$scratch/said" && status=0
  [[ $status == 0 ]] || cat "$scratch/said"
  expect "recipe: $2${3:+, block $3}" $status 0
}

# Makes $checkout, a clone of a repository with two commits: the version to upgrade from, and the working tree.
make_checkout() {
  local origin=$scratch/origin
  local commit=(git -C "$origin" -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit --quiet)
  rm -rf "$origin" "$checkout"
  git init --quiet "$origin"
  git archive "${UPGRADE_FROM:-7e64ac5}" | tar -xC "$origin"
  git -C "$origin" add --all
  "${commit[@]}" --message before
  git -C "$origin" rm -r --quiet .
  git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read --files-from - | tar -xC "$origin"
  git -C "$origin" add --all
  "${commit[@]}" --allow-empty --message after
  git clone --quiet "$origin" "$checkout"
}

# The checkout's compose.yaml as it is, but for the names, the port and the model.
start_with_compose() {
  cat >"$scratch/test.yaml" <<END
services:
  analyst:
    build: ${COMPOSE_BUILD:-.}
    image: localhost/analyst-stream:compose
    container_name: $name
    ports: !override ["127.0.0.1:$port:8000"]
    environment: {ANTHROPIC_BASE_URL: "http://127.0.0.1:$model_port"}
    volumes: ["$checkout/tests:/tests:ro"] # each version has its own offline model
END
  recipe deploy.md "The container"
  token=$(<"$checkout/.secrets/token")
  start_model
}

remove_containers() {
  local volumes # `down` leaves one with no name that an earlier container handed on
  volumes=$(inspect '.Mounts[].Name // empty' || true)
  [[ ! -e $scratch/test.yaml ]] || compose --profile database down --volumes --timeout 0 || true
  box rm --force "$name" || true
  box volume rm "$name" "$name-restored" $volumes || true
} >/dev/null 2>&1
