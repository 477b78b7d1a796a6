-- A shop that 300 tenants sell through. Its rows are made up, and the same on each run but for their times.
SELECT setseed(0.42);

CREATE TABLE tenants (
    tenant_id  text PRIMARY KEY,
    plan       text NOT NULL,
    region     text NOT NULL,
    gateway    text NOT NULL DEFAULT 'classic',
    seats      int NOT NULL,
    api_key    text NOT NULL DEFAULT md5(random()::text),
    updated_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON tenants (updated_at);

INSERT INTO tenants (tenant_id, plan, region, seats, updated_at)
SELECT 'shop-' || n,
       CASE WHEN n % 21 = 0 THEN 'enterprise' WHEN random() < 0.4 THEN 'team' ELSE 'starter' END,
       (ARRAY['eu', 'us', 'apac'])[1 + floor(random() * 3)],
       1 + floor(random() * 40),
       now() - interval '2 days' - random() * interval '90 days'
FROM generate_series(1, 300) AS n;

CREATE TABLE orders (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant_id  text NOT NULL REFERENCES tenants,
    status     text NOT NULL,
    amount     numeric(10, 2) NOT NULL,
    updated_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON orders (updated_at);
CREATE INDEX ON orders (tenant_id);

INSERT INTO orders (tenant_id, status, amount, updated_at)
SELECT 'shop-' || 1 + floor(random() ^ 2 * 300),
       (ARRAY['new', 'paid', 'paid', 'shipped'])[1 + floor(random() * 4)],
       5 + random() * 200,
       now() - interval '1 minute' - (5000 - n) * interval '15 s'
FROM generate_series(1, 5000) AS n;

ANALYZE;
