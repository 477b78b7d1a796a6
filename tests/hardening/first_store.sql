SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA spikeline;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE spikeline.batches (
    source_id integer NOT NULL,
    last_seq bigint NOT NULL,
    rows integer NOT NULL,
    end_bytes bigint NOT NULL,
    stored_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL
);
CREATE FUNCTION spikeline.bytes_until(source integer, seq bigint) RETURNS bigint
    LANGUAGE sql STABLE
    RETURN (SELECT (holder.end_bytes - (((holder.end_bytes - COALESCE((SELECT batches.end_bytes FROM spikeline.batches WHERE ((batches.source_id = bytes_until.source) AND (batches.last_seq < holder.last_seq)) ORDER BY batches.last_seq DESC LIMIT 1), (0)::bigint)) * LEAST((holder.last_seq - bytes_until.seq), (holder.rows)::bigint)) / holder.rows)) FROM spikeline.batches holder WHERE ((holder.source_id = bytes_until.source) AND (holder.last_seq >= bytes_until.seq)) ORDER BY holder.last_seq LIMIT 1);
CREATE FUNCTION spikeline.clip(whole text, longest integer) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN CASE WHEN (length(whole) > longest) THEN ("left"(whole, longest) || '…'::text) ELSE whole END;
CREATE FUNCTION spikeline.describe(payload json) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN (SELECT COALESCE(string_agg(((json_each_text.key || '='::text) || json_each_text.value), ' '::text), ''::text) AS "coalesce" FROM json_each_text(describe.payload) json_each_text(key, value));
CREATE FUNCTION spikeline.shortened(identity bytea) RETURNS bytea
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN CASE WHEN (length(identity) < 500) THEN identity ELSE sha256(identity) END;
CREATE TABLE spikeline.follows (
    job_id integer NOT NULL,
    source_id integer NOT NULL,
    seq bigint NOT NULL,
    joined_seq bigint NOT NULL,
    skips_history boolean DEFAULT false NOT NULL
);
CREATE TABLE spikeline.logs (
    source_id integer NOT NULL,
    last_seq bigint DEFAULT 0 NOT NULL,
    bytes bigint DEFAULT 0 NOT NULL,
    removed bigint DEFAULT 0 NOT NULL,
    expired_seq bigint DEFAULT 0 NOT NULL,
    "position" jsonb
);
CREATE TABLE spikeline.skips (
    job_id integer NOT NULL,
    source_id integer NOT NULL,
    after_seq bigint NOT NULL,
    last_seq bigint NOT NULL
);
CREATE VIEW spikeline.backlogs AS
 SELECT follows.job_id,
    follows.source_id,
    GREATEST((0)::numeric, ((LEAST((logs.last_seq - follows.seq), (logs.last_seq - logs.removed)))::numeric - skipped.events)) AS events,
    (((logs.last_seq - buffer.after_seq))::numeric - skipped.events) AS buffer_events,
    ((COALESCE((logs.bytes - spikeline.bytes_until(follows.source_id, buffer.after_seq)), (0)::bigint))::numeric - skipped.bytes) AS buffer_bytes
   FROM (spikeline.follows
     JOIN spikeline.logs USING (source_id)),
    LATERAL ( SELECT GREATEST(follows.seq, follows.joined_seq) AS after_seq) buffer,
    LATERAL ( SELECT COALESCE(sum((skips.last_seq - GREATEST(skips.after_seq, follows.seq))), (0)::numeric) AS events,
            COALESCE(sum((spikeline.bytes_until(skips.source_id, skips.last_seq) - spikeline.bytes_until(skips.source_id, GREATEST(skips.after_seq, follows.seq)))), (0)::numeric) AS bytes
           FROM spikeline.skips
          WHERE ((skips.job_id = follows.job_id) AND (skips.source_id = follows.source_id) AND (skips.last_seq > follows.seq))) skipped;
CREATE TABLE spikeline.buffers (
    job_id integer NOT NULL,
    dropped bigint DEFAULT 0 NOT NULL
);
CREATE TABLE spikeline.console_passes (
    digest bytea NOT NULL,
    expires_at timestamp with time zone NOT NULL
);
CREATE TABLE spikeline.cooldowns (
    job_id integer NOT NULL,
    subject bytea NOT NULL,
    fired_at timestamp with time zone NOT NULL
);
CREATE TABLE spikeline.counts (
    "time" timestamp with time zone NOT NULL,
    events bigint NOT NULL,
    total bigint NOT NULL,
    errors bigint NOT NULL,
    source_id integer NOT NULL,
    segment integer NOT NULL,
    severity smallint NOT NULL,
    dimensions text[] NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE spikeline.dead_letters (
    job_id integer NOT NULL,
    rank bigint NOT NULL,
    failed_in bigint NOT NULL,
    superseded_in bigint,
    closed_in bigint,
    replay_wanted boolean DEFAULT false NOT NULL,
    key_hash bigint,
    failed_at timestamp with time zone DEFAULT now() NOT NULL,
    source text NOT NULL,
    reason text NOT NULL,
    op text,
    payload text NOT NULL,
    own text
);
CREATE TABLE spikeline.events (
    "time" timestamp with time zone NOT NULL,
    seq bigint NOT NULL,
    segment integer NOT NULL,
    source_id integer NOT NULL,
    severity smallint NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL,
    op text,
    text text,
    payload json NOT NULL,
    previous json,
    total bigint,
    errors bigint,
    mark text
)
PARTITION BY LIST (segment);
CREATE TABLE spikeline.events_1 (
    "time" timestamp with time zone NOT NULL,
    seq bigint NOT NULL,
    segment integer DEFAULT 1 NOT NULL,
    source_id integer DEFAULT 2 NOT NULL,
    severity smallint NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL,
    op text,
    text text,
    payload json NOT NULL,
    previous json,
    total bigint,
    errors bigint,
    mark text
);
CREATE SEQUENCE spikeline.events_1_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 100000;
ALTER SEQUENCE spikeline.events_1_seq OWNED BY spikeline.events_1.seq;
CREATE TABLE spikeline.events_2 (
    "time" timestamp with time zone NOT NULL,
    seq bigint NOT NULL,
    segment integer DEFAULT 2 NOT NULL,
    source_id integer DEFAULT 3 NOT NULL,
    severity smallint NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL,
    op text,
    text text,
    payload json NOT NULL,
    previous json,
    total bigint,
    errors bigint,
    mark text
);
CREATE SEQUENCE spikeline.events_2_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 100000;
ALTER SEQUENCE spikeline.events_2_seq OWNED BY spikeline.events_2.seq;
CREATE TABLE spikeline.events_3 (
    "time" timestamp with time zone NOT NULL,
    seq bigint NOT NULL,
    segment integer DEFAULT 3 NOT NULL,
    source_id integer DEFAULT 6 NOT NULL,
    severity smallint NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL,
    op text,
    text text,
    payload json NOT NULL,
    previous json,
    total bigint,
    errors bigint,
    mark text
);
CREATE SEQUENCE spikeline.events_3_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 100000;
ALTER SEQUENCE spikeline.events_3_seq OWNED BY spikeline.events_3.seq;
CREATE TABLE spikeline.firing_deliveries (
    firing_id bigint NOT NULL,
    job_id integer NOT NULL,
    receiver text NOT NULL,
    state text DEFAULT 'pending'::text NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    due_at timestamp with time zone DEFAULT now() NOT NULL,
    last_error text
);
CREATE TABLE spikeline.firing_totals (
    job_id integer NOT NULL,
    firings bigint NOT NULL
);
CREATE TABLE spikeline.firings (
    id bigint NOT NULL,
    job_id integer NOT NULL,
    fired_at timestamp with time zone NOT NULL,
    notice jsonb NOT NULL,
    question jsonb NOT NULL,
    investigation jsonb
);
ALTER TABLE spikeline.firings ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME spikeline.firings_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE spikeline.health (
    job_id integer NOT NULL,
    revision integer NOT NULL,
    state text NOT NULL,
    last_error text,
    retry_at timestamp with time zone,
    caught_up_at timestamp with time zone,
    detail jsonb NOT NULL,
    first_caught_up_at timestamp with time zone
);
CREATE TABLE spikeline.jobs (
    id integer NOT NULL,
    uid uuid DEFAULT gen_random_uuid() NOT NULL,
    kind text NOT NULL,
    name text NOT NULL,
    spec jsonb NOT NULL,
    facts jsonb DEFAULT '{}'::jsonb NOT NULL,
    inputs text[] DEFAULT '{}'::text[] NOT NULL,
    paused boolean DEFAULT false NOT NULL,
    deleted boolean DEFAULT false NOT NULL,
    revision integer DEFAULT 1 NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);
ALTER TABLE spikeline.jobs ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME spikeline.jobs_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE spikeline.leases (
    job_id integer NOT NULL,
    worker text,
    epoch bigint DEFAULT 0 NOT NULL
);
CREATE TABLE spikeline.memos (
    source_id integer NOT NULL,
    name text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE spikeline.migrations (
    name text NOT NULL
);
CREATE TABLE spikeline.mirror_memos (
    job_id integer NOT NULL,
    source_id integer NOT NULL,
    name text NOT NULL,
    batch bigint NOT NULL,
    data bytea
);
ALTER TABLE ONLY spikeline.mirror_memos ALTER COLUMN data SET STORAGE EXTERNAL;
CREATE TABLE spikeline.mirrors (
    job_id integer NOT NULL,
    source_id integer NOT NULL,
    revision integer,
    state text,
    last_error text,
    retry_at timestamp with time zone,
    caught_up_at timestamp with time zone,
    guarantee text,
    warning text,
    expected bigint DEFAULT 0 NOT NULL
);
CREATE TABLE spikeline.refusals (
    source_id integer NOT NULL,
    revision integer NOT NULL,
    last_seq bigint NOT NULL,
    state text,
    error text NOT NULL,
    total bigint NOT NULL,
    streak bigint NOT NULL,
    refused_at timestamp with time zone NOT NULL
);
CREATE TABLE spikeline.roster (
    source_id integer NOT NULL,
    copy integer NOT NULL,
    identity bytea NOT NULL,
    key bytea NOT NULL
);
CREATE TABLE spikeline.roster_notes (
    source_id integer NOT NULL,
    id bigint NOT NULL,
    copy integer NOT NULL,
    identities text NOT NULL,
    keys text NOT NULL,
    gone text NOT NULL
);
ALTER TABLE ONLY spikeline.roster_notes ALTER COLUMN identities SET STORAGE EXTERNAL;
ALTER TABLE ONLY spikeline.roster_notes ALTER COLUMN keys SET STORAGE EXTERNAL;
ALTER TABLE ONLY spikeline.roster_notes ALTER COLUMN gone SET STORAGE EXTERNAL;
ALTER TABLE spikeline.roster_notes ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME spikeline.roster_notes_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE spikeline.secret_links (
    digest bytea NOT NULL,
    name text NOT NULL,
    url text,
    expires_at timestamp with time zone NOT NULL
);
CREATE TABLE spikeline.seen (
    source_id integer NOT NULL,
    identity bytea NOT NULL,
    version bigint NOT NULL,
    seen_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE spikeline.segments (
    id integer NOT NULL,
    source_id integer,
    first_seq bigint NOT NULL,
    indexed boolean DEFAULT false NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);
ALTER TABLE spikeline.segments ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME spikeline.segments_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE spikeline.sinks (
    job_id integer NOT NULL,
    epoch bigint DEFAULT 0 NOT NULL,
    commits bigint DEFAULT 0 NOT NULL,
    progress jsonb DEFAULT '{}'::jsonb NOT NULL,
    errors bigint DEFAULT 0 NOT NULL,
    set_up_for text
);
CREATE TABLE spikeline.tallies (
    source_id integer NOT NULL,
    seq bigint NOT NULL,
    candidates text[] NOT NULL,
    dimensions text[] NOT NULL
);
CREATE TABLE spikeline.tokens (
    hash bytea NOT NULL,
    salt bytea NOT NULL,
    source_id integer NOT NULL
);
CREATE UNLOGGED TABLE spikeline.workers (
    id text NOT NULL,
    seen_at timestamp with time zone NOT NULL,
    unable integer[] NOT NULL
);
ALTER TABLE ONLY spikeline.events ATTACH PARTITION spikeline.events_1 FOR VALUES IN (1);
ALTER TABLE ONLY spikeline.events ATTACH PARTITION spikeline.events_2 FOR VALUES IN (2);
ALTER TABLE ONLY spikeline.events ATTACH PARTITION spikeline.events_3 FOR VALUES IN (3);
ALTER TABLE ONLY spikeline.events_1 ALTER COLUMN seq SET DEFAULT nextval('spikeline.events_1_seq'::regclass);
ALTER TABLE ONLY spikeline.events_2 ALTER COLUMN seq SET DEFAULT nextval('spikeline.events_2_seq'::regclass);
ALTER TABLE ONLY spikeline.events_3 ALTER COLUMN seq SET DEFAULT nextval('spikeline.events_3_seq'::regclass);
COPY spikeline.batches (source_id, last_seq, rows, end_bytes, stored_at) FROM stdin;
2	2	2	66	2027-01-01 04:33:14.60677+00
3	1	1	8	2027-01-01 04:33:14.687209+00
6	1	1	197	2027-01-01 04:33:15.739984+00
\.
COPY spikeline.cooldowns (job_id, subject, fired_at) FROM stdin;
5	\\x30268b5e5f80d49ae351069968f511ec	2027-01-01 04:33:15.566122+00
\.
COPY spikeline.events_1 ("time", seq, segment, source_id, severity, key, type, op, text, payload, previous, total, errors, mark) FROM stdin;
2027-01-01 04:33:14.433198+00	1	1	2	9	acme	event	\N	\N	{"id":1,"tenant":"acme"}	\N	\N	\N	\N
2027-01-01 04:33:14.433198+00	2	1	2	17	globex	event	\N	\N	{"id":2,"tenant":"globex","level":"error"}	\N	\N	\N	\N
\.
COPY spikeline.events_2 ("time", seq, segment, source_id, severity, key, type, op, text, payload, previous, total, errors, mark) FROM stdin;
2027-01-01 04:33:14.619167+00	1	2	3	9	retired	event	\N	\N	{"id":1}	\N	\N	\N	\N
\.
COPY spikeline.events_3 ("time", seq, segment, source_id, severity, key, type, op, text, payload, previous, total, errors, mark) FROM stdin;
2027-01-01 04:33:15.566122+00	1	3	6	13	spikeline.triggers	trigger_fired	\N	failures fired: count >= 1 in 5m (now 1).	{"id":"09cbf495-8214-4c5f-971c-cf0f69c5704f","trigger":"failures","time":"2027-01-01T04:33:15.566122Z","text":"failures fired: count >= 1 in 5m (now 1).","condition":"count >= 1 in 5m","value":1.0}	\N	\N	\N	\N
\.
COPY spikeline.firing_totals (job_id, firings) FROM stdin;
5	1
\.
COPY spikeline.firings (id, job_id, fired_at, notice, question, investigation) FROM stdin;
1	5	2027-01-01 04:33:15.566122+00	{"id": "09cbf495-8214-4c5f-971c-cf0f69c5704f", "text": "failures fired: count >= 1 in 5m (now 1).", "time": "2027-01-01T04:33:15.566122Z", "value": 1.0, "trigger": "failures", "condition": "count >= 1 in 5m"}	{"group": {}, "scope": {"since": "2027-01-01T03:28:15.566122Z", "until": "2027-01-01T04:33:16.566122Z", "where": {}, "sources": ["deploys"]}, "window_start": "2027-01-01T04:28:15.566122Z"}	\N
\.
COPY spikeline.follows (job_id, source_id, seq, joined_seq, skips_history) FROM stdin;
4	2	0	0	f
5	2	2	0	f
\.
COPY spikeline.health (job_id, revision, state, last_error, retry_at, caught_up_at, detail, first_caught_up_at) FROM stdin;
2	1	ok	\N	\N	2027-01-01 04:33:11.936236+00	{}	2027-01-01 04:33:11.936236+00
3	1	ok	\N	\N	2027-01-01 04:33:12.664607+00	{}	2027-01-01 04:33:12.664607+00
4	1	ok	\N	\N	2027-01-01 04:33:13.343791+00	{"guarantee": "exactly once", "concurrency": 1}	2027-01-01 04:33:13.343791+00
1	1	ok	\N	\N	2027-01-01 04:33:16.671356+00	{}	2027-01-01 04:33:13.047778+00
5	1	ok	\N	\N	2027-01-01 04:33:16.671356+00	{}	2027-01-01 04:33:14.215366+00
\.
COPY spikeline.jobs (id, uid, kind, name, spec, facts, inputs, paused, deleted, revision, created_at) FROM stdin;
1	0da2bbc6-063f-44d9-8357-d97422ff8d9c	upkeep	upkeep	{}	{}	{}	f	f	1	2027-01-01 04:33:10.761312+00
2	0d5ec45b-4dd7-4c88-89d9-6f34775ea943	source	deploys	{"poll": null, "config": {"labels": [{"name": "tenant", "primary": true}], "id_field": "id", "retention": "999y"}, "connector": "webhook"}	{"shape": {"keys": ["id"], "columns": [], "time_column": null}, "labels": [{"map": {}, "name": "tenant", "const": null, "field": null, "pattern": null, "primary": true, "replace": ""}], "rekeyed": false, "retention_seconds": 31526042400.0}	{}	f	f	1	2027-01-01 04:33:11.745778+00
4	22a21af7-5ca1-4dda-b464-d6ba07ef6587	sink	out	{"config": {"batch": {"timeout_secs": 0.0}, "table": "deploys", "inputs": ["deploys"], "endpoint": "secret:warehouse"}}	{}	{deploys}	t	f	2	2027-01-01 04:33:13.015156+00
6	1751a8e3-4c0c-4f35-8dd1-3895164546a6	source	spikeline.triggers	{"poll": null, "config": {}, "connector": "webhook"}	{"shape": {"keys": [], "columns": [], "time_column": null}, "labels": [], "rekeyed": false, "retention_seconds": null}	{}	f	t	2	2027-01-01 04:33:13.919332+00
3	49e35f44-25a4-4ac9-bbd5-b70e8c8161bd	source	retired	{"poll": null, "config": {}, "connector": "webhook"}	{"shape": {"keys": [], "columns": [], "time_column": null}, "labels": [], "rekeyed": false, "retention_seconds": null}	{}	f	t	2	2027-01-01 04:33:12.569464+00
5	fb5a8402-51a7-4b7b-aed6-f007c81c1415	trigger	failures	{"config": {"sources": ["deploys"], "condition": {"threshold": 1.0}, "min_severity": "error"}}	{}	{deploys}	t	f	2	2027-01-01 04:33:13.834529+00
\.
COPY spikeline.leases (job_id, worker, epoch) FROM stdin;
1	spikeline a8dfbfd0c4f6	1
2	spikeline a8dfbfd0c4f6	1
4	\N	1
6	\N	0
3	\N	1
5	\N	1
\.
COPY spikeline.logs (source_id, last_seq, bytes, removed, expired_seq, "position") FROM stdin;
2	2	66	0	0	\N
3	1	8	0	0	\N
6	1	197	0	0	\N
\.
COPY spikeline.migrations (name) FROM stdin;
001_jobs.sql
002_timeline.sql
003_sinks.sql
004_intake.sql
005_triggers.sql
006_secret_links.sql
007_console.sql
008_replication.sql
009_mirrors.sql
\.
COPY spikeline.seen (source_id, identity, version, seen_at) FROM stdin;
2	\\x68c45c1c4ade44da5ff1f84ef38f684f	0	2027-01-01 04:33:14.433907+00
2	\\x79585ecdbeeb908292b67abc76fda8c2	0	2027-01-01 04:33:14.433907+00
\.
COPY spikeline.segments (id, source_id, first_seq, indexed, created_at) FROM stdin;
1	2	1	t	2027-01-01 04:33:14.433907+00
2	3	1	t	2027-01-01 04:33:14.620553+00
3	6	1	t	2027-01-01 04:33:15.635342+00
\.
COPY spikeline.sinks (job_id, epoch, commits, progress, errors, set_up_for) FROM stdin;
4	1	0	{"sent": 0, "ledger": null, "commits": 0, "position": {}, "received": 0, "rejected": 0, "unmapped": {}, "abandoned": 0, "sent_bytes": 0}	0	secret:warehouse deploys
\.
SELECT pg_catalog.setval('spikeline.events_1_seq', 100000, true);
SELECT pg_catalog.setval('spikeline.events_2_seq', 100000, true);
SELECT pg_catalog.setval('spikeline.events_3_seq', 100000, true);
SELECT pg_catalog.setval('spikeline.firings_id_seq', 1, true);
SELECT pg_catalog.setval('spikeline.jobs_id_seq', 6, true);
SELECT pg_catalog.setval('spikeline.roster_notes_id_seq', 1, false);
SELECT pg_catalog.setval('spikeline.segments_id_seq', 3, true);
ALTER TABLE ONLY spikeline.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (source_id, last_seq);
ALTER TABLE ONLY spikeline.buffers
    ADD CONSTRAINT buffers_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY spikeline.console_passes
    ADD CONSTRAINT console_passes_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY spikeline.cooldowns
    ADD CONSTRAINT cooldowns_pkey PRIMARY KEY (job_id, subject);
ALTER TABLE ONLY spikeline.dead_letters
    ADD CONSTRAINT dead_letters_pkey PRIMARY KEY (job_id, rank);
ALTER TABLE ONLY spikeline.firing_deliveries
    ADD CONSTRAINT firing_deliveries_pkey PRIMARY KEY (firing_id, receiver);
ALTER TABLE ONLY spikeline.firing_totals
    ADD CONSTRAINT firing_totals_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY spikeline.firings
    ADD CONSTRAINT firings_pkey PRIMARY KEY (id);
ALTER TABLE ONLY spikeline.follows
    ADD CONSTRAINT follows_pkey PRIMARY KEY (job_id, source_id);
ALTER TABLE ONLY spikeline.health
    ADD CONSTRAINT health_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY spikeline.jobs
    ADD CONSTRAINT jobs_kind_name_key UNIQUE (kind, name);
ALTER TABLE ONLY spikeline.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY spikeline.leases
    ADD CONSTRAINT leases_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY spikeline.logs
    ADD CONSTRAINT logs_pkey PRIMARY KEY (source_id);
ALTER TABLE ONLY spikeline.memos
    ADD CONSTRAINT memos_pkey PRIMARY KEY (source_id, name);
ALTER TABLE ONLY spikeline.migrations
    ADD CONSTRAINT migrations_pkey PRIMARY KEY (name);
ALTER TABLE ONLY spikeline.mirror_memos
    ADD CONSTRAINT mirror_memos_pkey PRIMARY KEY (job_id, source_id, name, batch);
ALTER TABLE ONLY spikeline.mirrors
    ADD CONSTRAINT mirrors_pkey PRIMARY KEY (job_id, source_id);
ALTER TABLE ONLY spikeline.refusals
    ADD CONSTRAINT refusals_pkey PRIMARY KEY (source_id);
ALTER TABLE ONLY spikeline.roster_notes
    ADD CONSTRAINT roster_notes_pkey PRIMARY KEY (source_id, id);
ALTER TABLE ONLY spikeline.secret_links
    ADD CONSTRAINT secret_links_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY spikeline.seen
    ADD CONSTRAINT seen_pkey PRIMARY KEY (source_id, identity);
ALTER TABLE ONLY spikeline.segments
    ADD CONSTRAINT segments_pkey PRIMARY KEY (id);
ALTER TABLE ONLY spikeline.sinks
    ADD CONSTRAINT sinks_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY spikeline.skips
    ADD CONSTRAINT skips_pkey PRIMARY KEY (job_id, source_id, after_seq);
ALTER TABLE ONLY spikeline.tallies
    ADD CONSTRAINT tallies_pkey PRIMARY KEY (source_id);
ALTER TABLE ONLY spikeline.tokens
    ADD CONSTRAINT tokens_pkey PRIMARY KEY (hash);
ALTER TABLE ONLY spikeline.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX counts_source_id_time_idx ON spikeline.counts USING btree (source_id, "time");
CREATE INDEX dead_letters_job_id_key_hash_idx ON spikeline.dead_letters USING btree (job_id, key_hash) WHERE (key_hash IS NOT NULL);
CREATE INDEX events_1_by_seq ON spikeline.events_1 USING btree (seq);
CREATE INDEX events_1_by_time ON spikeline.events_1 USING btree ("time", seq);
CREATE INDEX events_1_key_time_idx ON spikeline.events_1 USING btree (key, "time");
CREATE INDEX events_1_trouble ON spikeline.events_1 USING btree ("time") INCLUDE (segment, key, severity, total, errors) WHERE ((severity >= 13) OR (errors > 0));
CREATE INDEX events_2_by_seq ON spikeline.events_2 USING btree (seq);
CREATE INDEX events_2_by_time ON spikeline.events_2 USING btree ("time", seq);
CREATE INDEX events_2_key_time_idx ON spikeline.events_2 USING btree (key, "time");
CREATE INDEX events_2_trouble ON spikeline.events_2 USING btree ("time") INCLUDE (segment, key, severity, total, errors) WHERE ((severity >= 13) OR (errors > 0));
CREATE INDEX events_3_by_seq ON spikeline.events_3 USING btree (seq);
CREATE INDEX events_3_by_time ON spikeline.events_3 USING btree ("time", seq);
CREATE INDEX events_3_key_time_idx ON spikeline.events_3 USING btree (key, "time");
CREATE INDEX events_3_trouble ON spikeline.events_3 USING btree ("time") INCLUDE (segment, key, severity, total, errors) WHERE ((severity >= 13) OR (errors > 0));
CREATE INDEX firing_deliveries_job_id_state_due_at_idx ON spikeline.firing_deliveries USING btree (job_id, state, due_at);
CREATE INDEX firings_job_id_fired_at_idx ON spikeline.firings USING btree (job_id, fired_at);
CREATE INDEX firings_job_id_id_idx ON spikeline.firings USING btree (job_id, id);
CREATE INDEX firings_job_id_idx ON spikeline.firings USING btree (job_id) WHERE (investigation IS NULL);
CREATE INDEX follows_source_id_idx ON spikeline.follows USING btree (source_id);
CREATE UNIQUE INDEX roster_source_id_shortened_idx ON spikeline.roster USING btree (source_id, spikeline.shortened(identity));
CREATE INDEX seen_source_id_seen_at_idx ON spikeline.seen USING btree (source_id, seen_at) WHERE (version = 0);
CREATE INDEX segments_source_id_first_seq_idx ON spikeline.segments USING btree (source_id, first_seq);
ALTER TABLE ONLY spikeline.buffers
    ADD CONSTRAINT buffers_job_id_fkey FOREIGN KEY (job_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.cooldowns
    ADD CONSTRAINT cooldowns_job_id_fkey FOREIGN KEY (job_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.dead_letters
    ADD CONSTRAINT dead_letters_job_id_fkey FOREIGN KEY (job_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.firing_deliveries
    ADD CONSTRAINT firing_deliveries_firing_id_fkey FOREIGN KEY (firing_id) REFERENCES spikeline.firings(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.firing_totals
    ADD CONSTRAINT firing_totals_job_id_fkey FOREIGN KEY (job_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.firings
    ADD CONSTRAINT firings_job_id_fkey FOREIGN KEY (job_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.follows
    ADD CONSTRAINT follows_job_id_fkey FOREIGN KEY (job_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.follows
    ADD CONSTRAINT follows_source_id_fkey FOREIGN KEY (source_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.health
    ADD CONSTRAINT health_job_id_fkey FOREIGN KEY (job_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.leases
    ADD CONSTRAINT leases_job_id_fkey FOREIGN KEY (job_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.logs
    ADD CONSTRAINT logs_source_id_fkey FOREIGN KEY (source_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.memos
    ADD CONSTRAINT memos_source_id_fkey FOREIGN KEY (source_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.mirror_memos
    ADD CONSTRAINT mirror_memos_job_id_source_id_fkey FOREIGN KEY (job_id, source_id) REFERENCES spikeline.follows(job_id, source_id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.mirrors
    ADD CONSTRAINT mirrors_job_id_source_id_fkey FOREIGN KEY (job_id, source_id) REFERENCES spikeline.follows(job_id, source_id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.refusals
    ADD CONSTRAINT refusals_source_id_fkey FOREIGN KEY (source_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.roster_notes
    ADD CONSTRAINT roster_notes_source_id_fkey FOREIGN KEY (source_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.sinks
    ADD CONSTRAINT sinks_job_id_fkey FOREIGN KEY (job_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.skips
    ADD CONSTRAINT skips_job_id_source_id_fkey FOREIGN KEY (job_id, source_id) REFERENCES spikeline.follows(job_id, source_id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.tallies
    ADD CONSTRAINT tallies_source_id_fkey FOREIGN KEY (source_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY spikeline.tokens
    ADD CONSTRAINT tokens_source_id_fkey FOREIGN KEY (source_id) REFERENCES spikeline.jobs(id) ON DELETE CASCADE;
