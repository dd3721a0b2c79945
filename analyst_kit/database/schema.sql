-- What the role can read, as JSON. It asks only the catalogs, so it waits for no table's lock.
with readable as materialized (
    select class.oid, relkind, relispartition, class.oid::regclass::text as name
    from pg_class class join pg_namespace space on space.oid = relnamespace
    where relkind in ('r', 'p', 'v', 'm', 'f')
      and nspname !~ '^pg_' and nspname <> 'information_schema'
      and has_schema_privilege(space.oid, 'usage') and has_any_column_privilege(class.oid, 'select')
), listed as (
    select oid, relkind, name, row_number() over (order by not pg_table_is_visible(oid), name collate "C") as place
    from readable
    where not relispartition or pg_partition_root(oid) not in (select oid from readable)
)
select json_build_object('count', (select count(*) from listed), 'tables', to_json(array(
    select json_build_object(
        'name', name,
        'kind', relkind,
        'comment', obj_description(listed.oid, 'pg_class'),
        'columns', array(
            select json_build_array(
                attnum, quote_ident(attname), format_type(atttypid, atttypmod), description)
            from pg_attribute left join pg_description
                on (objoid, classoid, objsubid) = (attrelid, 'pg_class'::regclass, attnum)
            where attrelid = listed.oid and attnum > 0 and not attisdropped
              and has_column_privilege(attrelid, attnum, 'select')
            order by attnum),
        'keys', array(
            select json_build_array(contype, conkey, confrelid::regclass::text, array(
                select quote_ident(attname)
                from unnest(confkey) with ordinality as target (number, place)
                join pg_attribute on (attrelid, attnum) = (confrelid, number)
                order by target.place))
            from pg_constraint
            where conrelid = listed.oid and contype in ('p', 'u', 'f') and conparentid = 0
              and (contype <> 'f' or confrelid in (select oid from readable))
              and true = all (
                select has_column_privilege(confrelid, number, 'select') from unnest(confkey) number)
            order by contype = 'f', contype, conkey, conname))
    from listed
    where place <= 2000 -- more names than that never fit
    order by place)))
