CREATE TABLE IF NOT EXISTS dlock_leases (
    id bigint PRIMARY KEY,
    expires timestamptz NOT NULL
);

CREATE TABLE IF NOT EXISTS dlock_marks (
    name bytea PRIMARY KEY,
    id bytea NOT NULL,
    expires timestamptz NOT NULL
);

CREATE INDEX IF NOT EXISTS dlock_marks_expires ON dlock_marks (expires);

CREATE TABLE IF NOT EXISTS dlock_ended (
    seq bigint PRIMARY KEY
);

CREATE TABLE IF NOT EXISTS dlock_tickets (
    seq bigint GENERATED ALWAYS AS IDENTITY (CACHE 1),
    lease bigint NOT NULL,
    entered timestamptz NOT NULL,
    permits integer NOT NULL,
    awaited boolean NOT NULL DEFAULT FALSE,
    name bytea NOT NULL,
    id bytea NOT NULL,
    holder bytea NOT NULL,
    PRIMARY KEY (name, seq)
);
