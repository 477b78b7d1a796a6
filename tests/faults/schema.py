"""The tables, sources and sinks of a fault run."""

SOURCE_TABLES = """
    CREATE TABLE orders (
        id bigserial PRIMARY KEY, version int NOT NULL DEFAULT 1, amount int NOT NULL,
        updated_at timestamptz NOT NULL DEFAULT now()
    );
    CREATE INDEX ON orders (updated_at);
    CREATE TABLE clicks (page int NOT NULL, at timestamptz NOT NULL DEFAULT now());
    CREATE INDEX ON clicks (at);
    CREATE TABLE stock (id bigserial PRIMARY KEY, version int NOT NULL DEFAULT 1, amount int NOT NULL);

    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN NEW.updated_at = now(); RETURN NEW; END';
    CREATE TRIGGER touch BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION touch();

    -- What has truly committed, even when a crash kept the writer from hearing of it.
    CREATE TABLE history (name text, op text, id bigint, version int, amount int);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO history VALUES (TG_TABLE_NAME, lower(TG_OP), coalesce(NEW.id, OLD.id), NEW.version, NEW.amount);
        RETURN NULL;
    END $$;
    CREATE TRIGGER note AFTER INSERT OR UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION note();
    CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON stock FOR EACH ROW EXECUTE FUNCTION note();
"""

# The other sinks make their own tables. A negative amount is a bad row.
SINK_TABLES = """
    CREATE TABLE payments (id bigint PRIMARY KEY, amount int CHECK (amount >= 0));
    CREATE TABLE beacons (id bigint, amount int CHECK (amount >= 0));
"""

TABLE_SOURCES = {
    "orders": {"table": "orders", "cursor_column": "updated_at"},
    "clicks": {"table": "clicks", "cursor_column": "at"},
    "stock": {"table": "stock", "mode": "replication"},
    "mirror": {"table": "orders", "cursor_column": "updated_at", "timeline": False},
}
WEBHOOKS = {"payments": {"id_field": "id"}, "beacons": {}}
# Each source feeds one sink, and that one table, of the same name.
NAMES = [*TABLE_SOURCES, *WEBHOOKS]

POLL = "300ms"
# Small batches and quick retries give the faults more commits to hit.
SINK_OPTIONS = {
    "batch": {"timeout_secs": 0.1, "max_events": 500},
    "request": {"timeout_secs": 10, "retry_max_duration_secs": 2},
}


async def declare(agent, source_url, sink_url):
    for name, config in TABLE_SOURCES.items():
        await agent.create_source(
            name=name, connector="postgres", config={"dsn": source_url, **config}, poll=POLL
        )
    for name, config in WEBHOOKS.items():
        await agent.create_source(name=name, connector="webhook", config=config)
    for name in NAMES:
        config = {"endpoint": sink_url, "table": name, "inputs": [name], **SINK_OPTIONS}
        await agent.manage_sink(action="create", name=name, config=config)
