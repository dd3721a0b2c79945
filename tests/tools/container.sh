#!/usr/bin/env bash
# Builds the image and uses it as its owner would, with the offline model inside. Needs curl, git, jq, openssl and python3.
# Its arguments choose among the parts in container/: run, bubblewrap, compose, database, upkeep and upgrade.
# By default it tries them all.
#   RUNTIME        docker (the default) or podman, with any global flags
#   COMPOSE        the compose command, "$RUNTIME compose" by default
#   BUILD_FLAGS    added to `build`          RUN_FLAGS   added to `run`
#   COMPOSE_BUILD  the same as BUILD_FLAGS, for compose: '{network: host, args: {BASE: debian:13-slim}}'
#   NETWORK=host   where ports cannot be published; it leaves out the parts that use compose.yaml
#   PORT           on loopback, 8000 by default
#   UPGRADE_FROM   a commit, by default that of version 0.5
#   DATABASE_IMAGE in place of compose.yaml's PostgreSQL
#   KEEP_CHART     a file for the chart with CJK labels, to look at
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/tools/container/common.sh
source tests/tools/container/work.sh

if (($#)); then
  parts=("$@")
elif [[ ${NETWORK:-} == host ]]; then
  parts=(run bubblewrap)
else
  parts=(run bubblewrap compose database upkeep upgrade)
fi

trap 'remove_containers; rm -rf "$scratch"' EXIT
for part in "${parts[@]}"; do
  echo "== $part"
  source "tests/tools/container/$part.sh"
  remove_containers
done
echo "The container passes: ${parts[*]}."
