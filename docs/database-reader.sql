-- Makes the role of compose.yaml's sample database. It is not for any other database.

-- The image read the secret file, which holds the reader's URL, as the superuser's password.
\getenv url POSTGRES_PASSWORD
select substring(:'url' from '^postgresql://reader:([^@]+)@') as password \gset
create role reader login password :'password';
grant select on stores, products, sales to reader;
alter role current_user password null;
