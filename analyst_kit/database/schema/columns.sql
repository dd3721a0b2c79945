-- The columns that the role can read in some tables, as JSON. It waits for no table's lock.
with recursive bases (domain, base, modifier, checks) as (
    select oid, oid, -1, array[]::text[] collate "C" from pg_type where typtype = 'd'
    union all
    select domain, typbasetype, greatest(modifier, typtypmod), checks || array(
        select pg_get_expr(conbin, 0) from pg_constraint
        where contypid = base and contype = 'c' and convalidated order by conname)
    from bases join pg_type on oid = base and typtype = 'd'
), domains as materialized (
    select bases.* from bases join pg_type on oid = base and typtype <> 'd'
), enums as materialized (
    select enumtypid, array_agg(enumlabel order by enumsortorder) as labels from pg_enum group by 1
)
select json_agg(json_build_array(attrelid::bigint, json_build_object(
    'name', quote_ident(attname),
    'bare_name', attname,
    'type', format_type(type.oid, coalesce(modifier, atttypmod)),
    'is_text', type.typcategory = 'S',
    'domain', (select quote_ident(typname) from pg_type where oid = domain),
    'labels', labels,
    'checks', coalesce(checks, array[]::text[]),
    'comment', description)) order by attnum)
from pg_attribute
left join domains on domain = atttypid
join pg_type type on type.oid = coalesce(base, atttypid)
left join enums on enumtypid = case when type.typcategory = 'A' then type.typelem else type.oid end
left join pg_description on (objoid, classoid, objsubid) = (attrelid, 'pg_class'::regclass, attnum)
where attrelid = any({oids}) and attnum > 0 and not attisdropped
  and has_column_privilege(attrelid, attnum, 'select')
