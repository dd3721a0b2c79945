# The recipes of docs/upkeep.md to upgrade and to go back, each with an approval pending.

# The version's number can be the same in two commits, so the code itself is compared.
expect_the_checkouts_code() {
  expect "$1" "$(box exec "$name" sh -c 'cat /opt/venv/lib/*/site-packages/service.py' | cksum)" "$(cksum <"$checkout/service.py")"
}

make_checkout
git -C "$checkout" reset --quiet --hard HEAD~
start_with_compose
expect_the_checkouts_code "the old version runs"
read -r session approval < <(ask_first "echo once >>ran.txt; cat ran.txt")

recipe upkeep.md Upgrading
start_model
expect "the checkout is upgraded" "$(git -C "$checkout" log -1 --format=%s)" after
expect_the_checkouts_code "the new version runs"
expect "the old version's approval is pending" "$(api "/sessions/$session" | jq -r .approval.approval_id)" "$approval"
expect "a yes runs it" "$(say_yes "$session" "$approval" | results)" once
expect "a second yes does not" "$(say_yes "$session" "$approval" 2>/dev/null | jq -r .code)" stale_approval
read -r session approval < <(ask_first "echo back")

recipe upkeep.md Upgrading 2
start_model
expect "the checkout is back" "$(git -C "$checkout" log -1 --format=%s)" before
expect_the_checkouts_code "the old version runs again"
expect "it runs the new version's approval" "$(say_yes "$session" "$approval" | results)" back
