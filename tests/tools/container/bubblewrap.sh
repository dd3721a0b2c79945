# The image where user namespaces are allowed, as they are with podman as root.

build_image
start --security-opt seccomp=unconfined --security-opt apparmor=unconfined
if box exec "$name" unshare --map-root-user --mount true; then
  expect "the sandbox is bubblewrap" "$(api /healthz | jq -r .confinement)" bubblewrap
  try_the_work
else
  echo "skip  this machine allows no user namespaces"
fi
