-- The sample tables. psql runs this in the folder of the CSV files.

create table stores (
    store_id text primary key,
    name text not null,
    region text not null,
    opened date not null
);
create table products (
    product_id text primary key,
    name text not null,
    category text not null,
    unit_price numeric(8, 2) not null
);
create table sales (
    date date not null,
    store_id text not null references stores,
    product_id text not null references products,
    units integer not null,
    revenue numeric(12, 2) not null
);
\copy stores from 'stores.csv' with (format csv, header)
\copy products from 'products.csv' with (format csv, header)
\copy sales from 'sales.csv' with (format csv, header)
analyze;
