"""The sample questions that the offline model knows. It runs a fixed command and reports what came back."""

import re
from functools import partial
from typing import NamedTuple

PACE = 0.04
MARCH, WEEKENDS, CHART = QUESTIONS = (
    "Which store did best in March?",
    "Which category sells best on weekends?",
    "Chart monthly revenue by store and write a report.",
)
SAVE_WEEKLY = "Save a script, weekly.py, that reports the last full week's revenue by store, and run it."
RUN_WEEKLY = "Run reports/weekly.py."
DATABASE_CHART = "From the database, chart monthly revenue by store."
SAVE_LIVE_WEEKLY = (
    "Save a script, weekly.py, that charts the last full week's revenue by store from the database, and run it."
)
CANNOT = "I am a scripted stand-in, not a real model, so I cannot answer that. I know these questions:\n{}\n{}".format(
    "\n".join(f"- {question}" for question in (*QUESTIONS, DATABASE_CHART, SAVE_WEEKLY, SAVE_LIVE_WEEKLY, RUN_WEEKLY)),
    "For any other, set ANTHROPIC_API_KEY and use `make run`.",
)
NOT_AS_ASKED = 'I am a scripted stand-in, so this is about the sample question "{}", not about what you asked.\n\n'
NO_JSON = 'I am a scripted stand-in. The nearest question that I know is "{}", and I give JSON only for those words.'

RANK_STORES = """\
awk -F, 'NR==FNR {name[$1]=$2} $1~/^2026-03/ {sum[name[$2]]+=$5} END {for (s in sum) printf "%.2f %s\\n", sum[s], s}' \
stores.csv sales.csv | sort -rn"""
RANK_CATEGORIES = """\
python3 - <<'END'
import pandas as pd
sales = pd.read_csv("sales.csv", parse_dates=["date"]).merge(pd.read_csv("products.csv"), on="product_id")
totals = sales[sales.date.dt.day_of_week >= 5].groupby("category").revenue.sum().sort_values(ascending=False)
for category, revenue in totals.items():
    print(f"{revenue:.2f} {category}")
END"""
PLOT_TABLE = """\
axes = table.plot(marker="o", figsize=(8, 4.5), title="Monthly revenue by store", xlabel="", ylabel="Revenue")
axes.legend(title=None)
axes.figure.savefig(os.environ["OUT"] + "/revenue.png", dpi=110, bbox_inches="tight")
for store, revenue in table.sum().sort_values(ascending=False).items():
    print(f"{revenue:.2f} {store}")\
"""
DRAW = f"""\
python3 - <<'END'
import os
import pandas as pd
sales = pd.read_csv("sales.csv").merge(pd.read_csv("stores.csv"), on="store_id")
table = sales.assign(month=sales.date.str[:7]).pivot_table("revenue", "month", "name", "sum")
{PLOT_TABLE}
END"""

WEEKLY_SCRIPT = """\
\"""Revenue by store for the last full week, Monday to Sunday.\"""
import os
import pandas as pd
sales = pd.read_csv("sales.csv", parse_dates=["date"]).merge(pd.read_csv("stores.csv"), on="store_id")
sunday = pd.offsets.Week(weekday=6).rollback(sales.date.max())
week = sales[sales.date.between(sunday - pd.Timedelta(days=6), sunday)]
totals = week.groupby("name").revenue.sum().round(2).sort_values(ascending=False)
totals.to_csv(os.environ["OUT"] + f"/week-to-{sunday:%Y-%m-%d}.csv")
for store, revenue in totals.items():
    print(f"{revenue:.2f} {store}")
"""

BY_MONTH = """\
select name, date_trunc('month', date)::date as month, sum(revenue) as revenue
from sales join stores using (store_id) group by 1, 2"""
DRAW_FROM_DATABASE = f"""\
python3 - <<'END'
import os
from analyst_database import query
table = query(\"""{BY_MONTH}\""").pivot(index="month", columns="name", values="revenue")
{PLOT_TABLE}
END"""
LIVE_WEEKLY_SCRIPT = """\
\"""Revenue by store for the last full week in the database, Monday to Sunday.\"""
import os
from datetime import timedelta
from analyst_database import query
latest = query("select max(date) as day from sales").day[0].date()
sunday = latest - timedelta(days=latest.isoweekday() % 7)
totals = query(
    "select name, sum(revenue) as revenue from sales join stores using (store_id)"
    " where date between %s and %s group by name order by revenue desc",
    [sunday - timedelta(days=6), sunday],
).set_index("name").revenue
axes = totals.plot.barh(title=f"Revenue in the week to {sunday}", ylabel="")
axes.figure.savefig(os.environ["OUT"] + f"/week-to-{sunday}.png", bbox_inches="tight")
for store, revenue in totals.items():
    print(f"{revenue:.2f} {store}")
"""

PLAN = (
    "1. Read sales.csv and join the table that has the names.\n2. Add up the revenue.\n3. Report it. Shall I go ahead?"
)


class Conversation(NamedTuple):
    prompts: list[str]
    results: list[list[dict]]  # since the last prompt: a list for each step
    note: str  # what the service added to that prompt
    tools: list[str]

    @property
    def folder(self):
        return found[0] if (found := re.search("out/[0-9a-f-]{36}", self.note)) else "out/untold"


def ranking(lines):
    return [(name, f"{float(revenue):,.2f}") for revenue, name in (line.split(" ", 1) for line in lines)]


def winner(lines, when):
    (first, most), *others = ranking(lines)
    runner_up = ", ahead of {} with {}".format(*others[0]) if others else ""
    return f"**{first}** took the most {when}: {most}{runner_up}."


def best_store(outputs, _):
    if not outputs:
        return {"text": "Adding up March. ", "tools": [["Bash", {"command": RANK_STORES}]]}
    return {"text": winner(outputs[0], "in March")}


def best_category(outputs, _):
    if not outputs:
        return {"text": "Adding up Saturdays and Sundays. ", "tools": [["Bash", {"command": RANK_CATEGORIES}]]}
    return {"text": winner(outputs[0], "on weekends")}


def chart(outputs, folder):
    if not outputs:
        return {"text": "Drawing the chart. ", "tools": [["Bash", {"command": DRAW}]]}
    totals = outputs[0]
    if len(outputs) == 1:
        rows = "".join(f"| {store} | {revenue} |\n" for store, revenue in ranking(totals))
        report = f"# Revenue by store\n\n![Monthly revenue](revenue.png)\n\n| Store | Revenue |\n|---|---:|\n{rows}"
        write = ["Write", {"file_path": f"{folder}/report.md", "content": report}]
        return {"text": "Writing the report. ", "tools": [write]}
    return {"text": f"{winner(totals, 'overall')} See {folder}/revenue.png and {folder}/report.md."}


def chart_from_database(outputs, folder):
    if not outputs:
        return {"text": "Querying and drawing. ", "tools": [["Bash", {"command": DRAW_FROM_DATABASE}]]}
    return {"text": f"{winner(outputs[0], 'overall')} See {folder}/revenue.png."}


def save_weekly(outputs, folder, code=WEEKLY_SCRIPT):
    if not outputs:
        return {"tools": [["Write", {"file_path": f"{folder}/weekly.py", "content": code}]]}
    return run_weekly(outputs[1:], folder, script='"$OUT/weekly.py"')


def run_weekly(outputs, _, script="reports/weekly.py"):
    if not outputs:
        return {"text": "Running the script. ", "tools": [["Bash", {"command": f"python3 {script}"}]]}
    return {"text": winner(outputs[0], "in the last full week")}


BEST = "best|top|most|highest"
KEYWORDS = {
    SAVE_LIVE_WEEKLY: ("save", "script", "weekly.py", "database"),
    SAVE_WEEKLY: ("save", "script", "weekly.py"),
    RUN_WEEKLY: ("run", "reports/weekly.py"),
    DATABASE_CHART: ("chart|plot|graph", "revenue|sales", "database"),
    CHART: ("chart|plot|graph", "revenue|sales"),
    MARCH: (BEST, "store|shop", "march"),
    WEEKENDS: (BEST, "categor", "weekend"),
}
ANSWERS = {CHART: chart, MARCH: best_store, WEEKENDS: best_category}
ANSWERS |= {SAVE_WEEKLY: save_weekly, RUN_WEEKLY: run_weekly}
ANSWERS |= {DATABASE_CHART: chart_from_database, SAVE_LIVE_WEEKLY: partial(save_weekly, code=LIVE_WEEKLY_SCRIPT)}
ASSENT = re.compile(r"(\W*\b(go|yes|ok|okay)\b( +(ahead|on|please))*)+\W*", re.I)


def nearest_sample(prompt):
    matching = (sample for sample, words in KEYWORDS.items() if all(re.search(each, prompt, re.I) for each in words))
    return next(matching, None)


def plainly(question):
    return "".join(question.casefold().split()).rstrip(".?!…")


def question_in(prompts):
    """Return the question to answer: the last prompt or, if that is a yes, the one before plus what follows the yes."""
    *earlier, prompt = prompts
    if earlier and not nearest_sample(prompt) and (assent := ASSENT.match(prompt)):
        return f"{earlier[-1]} {prompt[assent.end() :]}"
    return prompt


def text_of(result):
    content = result.get("content", "")
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    return text.partition("<system-reminder>")[0].strip()


def as_json(output):
    """Return a step that gives the top of a ranking as structured output, in the shape of the demo's schema."""
    revenue, name = output[-1][0].split(" ", 1)
    fields = {"name": name, "revenue": float(revenue)}
    return {"text": "My script can fill only `name` and `revenue`.", "tools": [["StructuredOutput", fields]]}


def reply(conversation):
    """Return the offline model's next step, paced so that a person can watch it stream."""
    return next_step(conversation) | {"pace": PACE}


def next_step(conversation):
    question = question_in(conversation.prompts)
    sample = nearest_sample(question)
    if sample is None:
        return {"text": "Then I will leave it." if "said no" in conversation.note else CANNOT}
    step = step_towards(ANSWERS[sample], conversation)
    if plainly(question) == plainly(sample):
        return step
    if "StructuredOutput" in conversation.tools:  # a program reads `output` alone, and would miss a notice
        return {"text": NO_JSON.format(sample)}
    # Every step gets the notice: `reply` holds only the last step's text, and an approval can make any step the last.
    return step | {"text": NOT_AS_ASKED.format(sample) + step.get("text", "")}


def step_towards(answer, conversation):
    if "plan" in conversation.note:
        return {"text": PLAN}
    returned = [step[0] for step in conversation.results]
    if not any(result.get("is_error") for result in returned):
        outputs = [text_of(result).splitlines() for result in returned]
        try:
            return (
                as_json(outputs)
                if outputs and "StructuredOutput" in conversation.tools
                else answer(outputs, conversation.folder)
            )
        except ValueError:
            pass
    return {"text": f"My script needs the sample data and the demo's schema. It got:\n{text_of(returned[-1])}"}
