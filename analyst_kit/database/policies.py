"""Detects when row-level security has hidden rows from a query, and names the tables."""

import json
import re
from typing import TypedDict

import psycopg
from describe.wording import cut, printable

from .connection import Connection, first_value, run_one_statement

TRIAL_MILLISECONDS = 1000
ROWS_HIDDEN = (
    "Caution: row-level security lets this role see only some rows of {names}, or none."
    " The result covers only those, so say that in the answer."
)

# Whether policies may hide rows of the table `class` from the role `reader`. No row is hidden if
# some policy permits every row and no policy restricts. Only constant conditions go through
# pg_get_expr, since printing any other condition would lock the table.
HIDES_ROWS = """(
    class.relrowsecurity and not (reader.rolsuper or reader.rolbypassrls)
    and (class.relforcerowsecurity or not pg_has_role(reader.oid, class.relowner, 'usage'))
    and (select bool_or(polpermissive and is_true) and bool_and(polpermissive or is_true)
         from pg_policy, lateral (
             select case when polqual::text like '{CONST %' then pg_get_expr(polqual, 0) = 'true'
                         else false end as is_true) condition
         where polrelid = class.oid and polcmd in ('r', '*') and polqual is not null
           and exists (select from unnest(polroles) role
                       where role = 0 or pg_has_role(reader.oid, role, 'usage'))) is not true)"""

# Finds what the query read from its locks, since a query locks every table and view it reads.
HAS_READ_UNDER_ROW_SECURITY = """
select 1 from pg_locks join pg_class on oid = relation
where pid = pg_backend_pid() and relrowsecurity"""

# Lists the locked tables whose policies may hide rows. A view reads with its owner's rights unless
# it is `security_invoker`. A child table is skipped if its parent was read, since the parent's
# policies apply.
SUSPECTS = f"""
with locked as materialized (
    select class.* from pg_locks join pg_class class on class.oid = relation
    where pid = pg_backend_pid() and (relrowsecurity or relhassubclass or relkind = 'v')
), guarded as (
    select oid::regclass::text as name, relname as bare_name,
        (select {HIDES_ROWS} from pg_roles reader where rolname = current_user) as hides_from_role,
        (select bool_or({HIDES_ROWS})
         from pg_depend join pg_rewrite rule on rule.oid = objid
         join locked view on view.oid = ev_class join pg_roles reader on reader.oid = view.relowner
         where (classid, refclassid) = ('pg_rewrite'::regclass, 'pg_class'::regclass)
           and refobjid = class.oid and view.relkind = 'v' and not exists (
               select from pg_options_to_table(view.reloptions) where
               case when option_name = 'security_invoker' then option_value::bool end)
        ) as hides_from_view
    from locked class
    where relrowsecurity and not exists (
        select from pg_inherits join locked on locked.oid = inhparent where inhrelid = class.oid)
)
select json_agg(guarded order by name) from guarded where hides_from_role or hides_from_view"""


class Suspect(TypedDict):
    """A table that a query has read, and whose policies may have applied."""

    name: str
    bare_name: str
    hides_from_view: bool | None  # None if no view read it as the view's owner


def cautions(connection: Connection, sql: str) -> list[str]:
    """Return a caution if row-level security filtered the query's rows.

    The query must already have run in this transaction.
    """
    names = ", ".join(filtered_tables(connection, sql))
    return [ROWS_HIDDEN.format(names=printable(cut(names, 300)))] if names else []


def filtered_tables(connection: Connection, sql: str) -> list[str]:
    if not first_value(connection, HAS_READ_UNDER_ROW_SECURITY):  # far quicker to plan
        return []
    suspects: list[Suspect] = json.loads(first_value(connection, SUSPECTS) or "[]")
    if not suspects:
        return []
    may_be_in_a_function = any(each["hides_from_view"] is None for each in suspects)
    refusal = refusal_without_policies(connection, sql, must_run=may_be_in_a_function)
    if not refusal:
        return []
    # A table that a view reads unfiltered counts only if the SQL or the error also names the table.
    return [
        each["name"]
        for each in suspects
        if each["hides_from_view"] is not False or mentions(f"{refusal} {sql}", each["bare_name"])
    ]


def refusal_without_policies(connection: Connection, sql: str, *, must_run: bool) -> str:
    """Try the query with row security off, and return the error, or "" if there is none.

    With row security off, PostgreSQL raises an error for any query that a policy would filter.
    `must_run` executes the query as well as planning it. That is needed for queries inside
    functions, which are planned only when they run, and may be exempt under SECURITY DEFINER.
    """
    try:
        with connection.transaction(force_rollback=True):
            connection.execute("set local row_security = off")
            run_one_statement(connection, f"declare trial no scroll cursor for {sql}")
            if must_run:
                connection.execute(f"set local statement_timeout = {TRIAL_MILLISECONDS}")
                connection.execute("move all from trial")
    except psycopg.DatabaseError as error:
        return str(error)
    return ""


def mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.IGNORECASE))
