# The analyst's work with default settings, which each way of starting the container must allow.

try_the_work() {
  sandbox=$(api /healthz | jq -r .confinement)
  expect "$sandbox hides the secrets, the conversations and the network" "$(leaks)" end
  try_the_main_job
  try_careless_commands
  try_the_libraries
  try_the_programs
  try_a_database_in_wal_mode
  try_the_catalogue
}

# Leaves its conversation's id in $session.
try_the_main_job() {
  local answer
  printf '%s\n' date,store_id,product_id,units,revenue \
    2026-01-05,S4,P01,1,700.50 2026-02-05,S4,P01,1,300 2026-02-05,S1,P01,1,20 >"$scratch/sales.csv"
  api /files/ -T "$scratch/sales.csv"
  answer=$(ask "Chart monthly revenue by store." | ending)
  session=$(jq -r .session_id <<<"$answer")
  expect "the results are in the conversation's folder" \
    "$(jq -r '.files[]' <<<"$answer" | sort | xargs)" "out/$session/report.md out/$session/revenue.png"
  expect "the chart is a PNG" "$(kind_of "out/$session/revenue.png")" PNG
  expect "the report has the upload's figures" "$(api "/files/out/$session/report.md" | grep Quarry)" "| Quarry Hill | 1,000.50 |"
}

try_careless_commands() {
  local state=(box exec "$name" stat --format '%n %i %a %s %y' workspace/sales.csv "workspace/out/$session/report.md")
  local before said
  before=$("${state[@]}")
  said=$(output_of "python3 -c 'import pandas; pandas.read_csv(\"sales.csv\").head(1).to_csv(\"sales.csv\")'")
  expect "a script that saves over its input fails" "$(holds '^failed' <<<"$said")" yes
  expect "the model is told where to save" "$(heard | jq '.messages[-1]' | holds 'Save files there')" yes
  said=$(output_of "
    for file in sales.csv out/$session/report.md; do
      sed -i 1d \$file; : >\$file; chmod 600 \$file; touch \$file; mv \$file \$TMPDIR; rm -f \$file
    done 2>/dev/null; echo tried")
  expect "careless commands are tried" "$said" tried
  said=$(use_tools '["Read", {"file_path": "sales.csv"}]' '["Write", {"file_path": "sales.csv", "content": ""}]' | results)
  expect "Write is refused, with the folder to use" "$(holds '^failed.*out/' <<<"$said")" yes
  expect "the table and another conversation's result are untouched" "$("${state[@]}")" "$before"
  expect "the table is as it was uploaded" "$(api /files/sales.csv)" "$(<"$scratch/sales.csv")"
}

# Leaves a workbook and a PDF among the inputs.
try_the_libraries() {
  local turn folder page
  api /files/ -T tests/tools/container/libraries.py
  turn=$(run_bash "python3 libraries.py")
  expect "each library of the brief does its work, with no warning" "$(results <<<"$turn")" "all work"
  folder=out/$(ending <<<"$turn" | jq -r .session_id)
  expect "a chart has Chinese, Japanese and Korean labels" "$(kind_of "$folder/cjk.png")" PNG
  [[ -z ${KEEP_CHART:-} ]] || api "/files/$folder/cjk.png" -o "$KEEP_CHART"
  for file in budget.xlsx cjk.pdf; do
    api "/files/$folder/$file" -o "$scratch/$file"
    api /files/ -T "$scratch/$file"
  done
  page=$(use_tools '["Read", {"file_path": "cjk.pdf", "pages": "1"}]' | results)
  expect "a PDF's page is read" "$(holds '^failed' <<<"$page") $(holds '\[image]' <<<"$page")" "no yes"
}

try_the_programs() {
  (cd "$scratch" && echo Thornby,12 >late.csv && python3 -m zipfile --create late.zip late.csv)
  api /files/ -T "$scratch/late.zip"
  api /files/ -T tests/tools/container/programs.sh
  expect "each program of the image does its work" "$(output_of "bash programs.sh")" "all work"
}

# One of its two rows is only in the -wal.
try_a_database_in_wal_mode() {
  local read="import pandas, sqlite3; print(pandas.read_sql('select * from till', sqlite3.connect('till.db')).takings.sum())"
  local write="import sqlite3; sqlite3.connect('till.db', isolation_level=None).execute('delete from till')"
  rm -f "$scratch"/till.db*
  python3 - "$scratch/till.db" <<'END'
import os, sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.executescript("""
    create table till (takings); insert into till values (4000);
    pragma journal_mode = wal; insert into till values (107);""")
os._exit(0)  # closing it would empty the -wal
END
  api /files/ -T "$scratch/till.db"
  api /files/ -T "$scratch/till.db-wal"
  expect "Python reads all of a SQLite file in WAL mode" "$(output_of "python3 -c \"$read\"")" 4107
  expect "so does sqlite3" "$(output_of "sqlite3 till.db 'select sum(takings) from till'")" 4107
  expect "a write to it fails in Python" "$(output_of "python3 -c \"$write\"" | holds readonly)" yes
  expect "and in sqlite3" "$(output_of "sqlite3 till.db 'delete from till'" | holds readonly)" yes
}

try_the_catalogue() {
  local described told
  printf 'region;takings\nFenwick;4107\n' | api /files/regions.csv -T -
  echo "The year starts in April." | api /files/ANALYST.md -T -
  described=$(output_of "describe late.zip sales.csv budget.xlsx till.db cjk.pdf")
  expect "describe reads an archive, a table, a workbook, SQLite and a PDF" \
    "$(holds '^failed' <<<"$described") $(lacks late.csv store_id Harbourside takings "Takings 4107" <<<"$described")" "no nothing"
  told=$(heard | jq '.messages[0]')
  expect "the catalogue has a table, a workbook's sheets and rows, and SQLite's columns" \
    "$(lacks "Fenwick;4107" Forecast Assumptions Harbourside "till.*takings" <<<"$told")" nothing
  expect "the notes follow it" "$(holds "starts in April" <<<"$told")" yes
}
