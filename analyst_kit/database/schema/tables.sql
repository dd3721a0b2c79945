-- The tables that the role can read, as JSON. It waits for no table's lock.
with recursive readable as materialized (
    select class.oid
    from pg_class class join pg_namespace space on space.oid = relnamespace
    where relkind in ('r', 'p', 'v', 'm', 'f')
      and nspname !~ '^pg_' and nspname <> 'information_schema'
      and has_schema_privilege(space.oid, 'usage') and has_any_column_privilege(class.oid, 'select')
      and not exists (
          select from pg_depend
          where (classid, objid, deptype) = ('pg_class'::regclass, class.oid, 'e'))
), family (root, member) as (
    select oid, oid from readable
    union
    select root, inhrelid from family join pg_inherits on inhparent = member
), members as materialized (
    select root, member as oid, relname as name, relkind as kind, reltuples,
        pg_stat_get_live_tuples(member) as live_rows,
        -- A child with columns of its own keeps its entry, or nothing would show them.
        member <> root and (relispartition or (
            select count(*) filter (where attrelid = member) = count(*) filter (where attrelid = root)
            from pg_attribute where attrelid in (member, root) and attnum > 0 and not attisdropped
        )) as is_folded
    from family join pg_class on oid = member
), links as materialized (
    select distinct root as source, confrelid as target
    from pg_constraint join members on members.oid = conrelid
    where contype = 'f' and conparentid = 0 and confrelid <> root
      and root not in (select oid from members where is_folded)
)
select json_agg(json_build_object(
    'oid', class.oid::bigint,
    'name', class.oid::regclass::text,
    'schema', nspname,
    'bare_name', relname,
    'is_on_search_path', pg_table_is_visible(class.oid),
    'kind', relkind,
    'is_populated', relispopulated,
    'is_filtered', {hides_rows},
    'comment', description,
    'is_commented', class.oid in (select objoid from pg_description where classoid = 'pg_class'::regclass),
    'referrers', coalesce(referrers, 0),
    'has_foreign_key', class.oid in (select source from links),
    'parents', array(
        select inhparent::regclass::text from pg_inherits
        where inhrelid = class.oid and inhparent in (select oid from readable) order by inhseqno),
    'members', members))
from (
    select root, json_agg(json_build_array(oid::bigint, name, kind, reltuples, live_rows, is_folded)) as members
    from members where root not in (select oid from members where is_folded) group by root
) listed
join pg_class class on class.oid = root
join pg_namespace space on space.oid = relnamespace
join pg_roles reader on rolname = current_user
left join pg_description on (objoid, classoid, objsubid) = (root, 'pg_class'::regclass, 0)
left join (select target, count(*) as referrers from links group by target) referred on target = root
