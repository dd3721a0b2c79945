-- The keys of some tables, as JSON. It waits for no table's lock.
with keys (owner, kind, numbers, target, target_numbers) as (
    -- From the indexes, since some frameworks make a unique index with no constraint.
    select indrelid, case when indisprimary then 'primary key' else 'unique' end,
        (indkey::int2[])[:indnkeyatts - 1], null, null
    from pg_index
    where indrelid = any({oids}) and indisunique and indisvalid and indpred is null and indexprs is null
    union all
    select conrelid, 'foreign key', conkey, confrelid, confkey
    from pg_constraint join pg_class target on target.oid = confrelid
    where conrelid = any({oids}) and contype = 'f' and conparentid = 0
      and has_schema_privilege(target.relnamespace, 'usage')
      and true = all (select has_column_privilege(confrelid, number, 'select') from unnest(confkey) number)
)
select json_agg(json_build_array(
    owner::bigint,
    kind,
    array(
        select quote_ident(attname) from unnest(numbers) with ordinality as own (number, place)
        join pg_attribute on (attrelid, attnum) = (owner, number) order by place),
    coalesce(target::regclass::text, ''),
    array(
        select quote_ident(attname) from unnest(target_numbers) with ordinality as other (number, place)
        join pg_attribute on (attrelid, attnum) = (target, number)
        where not exists (
            select from pg_constraint where (conrelid, contype, conkey) = (target, 'p', target_numbers))
        order by place)))
from keys
