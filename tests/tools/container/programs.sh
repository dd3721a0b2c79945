# An agent's script that uses each program of the image, and does ordinary work in its own folders.

set -euo pipefail
trap 'echo "failed: $BASH_COMMAND"' ERR
inputs=$PWD
cd "$OUT"

cp -p "$inputs/sales.csv" .
[[ $(stat --format '%a %y' sales.csv) == "$(stat --format '%a %y' "$inputs/sales.csv")" ]]
sed -i 1d sales.csv

printf '#!/bin/sh\necho ran\n' >"$TMPDIR/script"
chmod +x "$TMPDIR/script"
mv "$TMPDIR/script" .
[[ $(./script) == ran ]]

for compression in gzip bzip2 xz; do
  mkdir $compression
  tar --create --$compression --file packed script sales.csv
  tar --extract --file packed --directory $compression
  [[ $($compression/script) == ran ]]
done

unzip -q "$inputs/late.zip"
zip -q again.zip late.csv
[[ $(unzip -p again.zip late.csv) == Thornby,12 ]]
[[ $(file --brief again.zip) == Zip* ]]

[[ $(jq -n '4000 + 107') == 4107 ]]
[[ $(sqlite3 own.db 'pragma journal_mode = wal; create table t (n); insert into t values (7); select n from t') == *7 ]]

[[ $(pdftotext "$inputs/cjk.pdf" -) == *"Takings 4107"* ]]
pdftoppm -png -singlefile "$inputs/cjk.pdf" page
[[ $(file --brief page.png) == PNG* ]]

echo "all work"
