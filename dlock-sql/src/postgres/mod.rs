//! PostgreSQL's statements.

mod setup;

use crate::dialect::{At, Link, NewTicket, Statements, TicketRow, gates, micros, permits};
use crate::settings::Settings;
use crate::watches::{self, Watches};
use dlock_core::Result;
use dlock_core::backend::Endpoint;
use sqlx::postgres::{PgConnectOptions, PgConnection};
use sqlx::{Postgres, query, query_as, query_scalar};
use std::sync::Arc;
use std::time::Duration;

/// The first half of the gates' advisory lock keys: "dlck" in ASCII.
const GATE_CLASS: i32 = 0x646c_636b;

/// The microseconds that ticket `t` has left. Only `now()` is from before the snapshot: by a later
/// time, a slow statement would find a lease expired whose renewals it cannot see.
macro_rules! left {
    () => {
        "coalesce((
            SELECT (date_part('epoch', expires - now()) * 1e6)::int8 FROM dlock_leases
            WHERE id = t.lease AND NOT EXISTS (SELECT FROM dlock_ended WHERE seq = t.seq)), 0)"
    };
}

fn columns<'a>(tickets: impl IntoIterator<Item = &'a At<'a>>) -> (Vec<&'a [u8]>, Vec<i64>) {
    tickets.into_iter().map(|at| (at.name, at.seq)).unzip()
}

/// Runs a statement whose parameters are tickets' names and numbers, and which gives numbers.
async fn numbers(
    link: &mut Link<Postgres>,
    sql: &str,
    tickets: &[At<'_>],
) -> sqlx::Result<Vec<i64>> {
    let (names, seqs) = columns(tickets);
    query_scalar(link.settings.sql(sql))
        .bind(names)
        .bind(seqs)
        .fetch_all(&mut link.connection)
        .await
}

impl Statements for Postgres {
    const BACKEND: &'static str = "postgres";
    const SCHEMA: &'static str = include_str!("../../schema/postgres.sql");

    type Options = PgConnectOptions;

    fn options(endpoint: &mut Endpoint) -> Result<PgConnectOptions> {
        setup::options(endpoint)
    }

    async fn prepare(options: &PgConnectOptions, settings: &Arc<Settings>) -> Result<()> {
        setup::prepare(options, settings).await
    }

    async fn connect(options: &PgConnectOptions, settings: &Arc<Settings>) -> Result<Link<Self>> {
        setup::connect(options, settings).await
    }

    async fn listen(options: PgConnectOptions, settings: Arc<Settings>, watches: Arc<Watches>) {
        setup::listen(options, &settings, &watches).await;
    }

    async fn open_lease(link: &mut Link<Self>, id: i64, length: Duration) -> sqlx::Result<()> {
        let sql = "INSERT INTO dlock_leases VALUES ($1, clock_timestamp() + $2 * interval '1 microsecond')";
        query(link.settings.sql(sql))
            .bind(id)
            .bind(micros(length))
            .execute(&mut link.connection)
            .await
            .map(drop)
    }

    async fn extend_lease(link: &mut Link<Self>, id: i64, length: Duration) -> sqlx::Result<bool> {
        let sql =
            "UPDATE dlock_leases SET expires = clock_timestamp() + $2 * interval '1 microsecond'
                   WHERE id = $1 AND expires > clock_timestamp()";
        let update = query(link.settings.sql(sql)).bind(id).bind(micros(length));
        Ok(update.execute(&mut link.connection).await?.rows_affected() == 1)
    }

    async fn insert(link: &mut Link<Self>, tickets: &[NewTicket<'_>]) -> sqlx::Result<()> {
        // The condition names no column, so it is evaluated once, before any row is made.
        let sql = "INSERT INTO dlock_tickets (name, id, holder, permits, lease, entered)
                   SELECT *, statement_timestamp() FROM unnest($1, $2, $3, $4, $5)
                   WHERE (SELECT count(pg_advisory_xact_lock($6, gate)) FROM unnest($7) gate) > 0";
        let each = || tickets.iter();
        query(link.settings.sql(sql))
            .bind(each().map(|new| new.name).collect::<Vec<_>>())
            .bind(each().map(|new| new.ticket.id().uuid().into_bytes()).collect::<Vec<_>>())
            .bind(each().map(|new| new.ticket.holder().as_stored().as_bytes()).collect::<Vec<_>>())
            .bind(each().map(|new| permits(new.ticket.mode())).collect::<Vec<_>>())
            .bind(each().map(|new| new.lease).collect::<Vec<_>>())
            .bind(GATE_CLASS)
            .bind(gates(tickets))
            .execute(&mut link.connection)
            .await
            .map(drop)
    }

    async fn read(link: &mut Link<Self>, names: &[&[u8]]) -> sqlx::Result<Vec<TicketRow>> {
        let sql = concat!(
            "SELECT name, seq, id, permits, holder,
                    (date_part('epoch', statement_timestamp() - entered) * 1e6)::int8, ",
            left!(),
            " FROM dlock_tickets t WHERE name = ANY($1)"
        );
        query_as(link.settings.sql(sql)).bind(names).fetch_all(&mut link.connection).await
    }

    async fn present(link: &mut Link<Self>, tickets: &[At<'_>]) -> sqlx::Result<Vec<i64>> {
        let sql = "SELECT seq FROM unnest($1, $2) asked (name, seq) JOIN dlock_tickets t USING (name, seq)
                   WHERE NOT EXISTS (SELECT FROM dlock_ended WHERE seq = t.seq)";
        numbers(link, sql, tickets).await
    }

    async fn delete(link: &mut Link<Self>, tickets: &[(At<'_>, String)]) -> sqlx::Result<Vec<i64>> {
        let sql = "DELETE FROM dlock_tickets t
                   USING unnest($1, $2, $3) asked (name, seq, news), LATERAL (
                       SELECT name, seq FROM dlock_tickets WHERE name = asked.name AND seq = asked.seq
                       FOR UPDATE SKIP LOCKED) free
                   WHERE t.name = free.name AND t.seq = free.seq
                   RETURNING t.seq, CASE WHEN t.awaited THEN pg_notify('dlock_news', news) END";
        let (names, seqs) = columns(tickets.iter().map(|(at, _)| at));
        let news: Vec<_> = tickets.iter().map(|(_, news)| news.as_str()).collect();
        query_scalar(link.settings.sql(sql))
            .bind(names)
            .bind(seqs)
            .bind(news)
            .fetch_all(&mut link.connection)
            .await
    }

    async fn end(link: &mut Link<Self>, tickets: &[At<'_>]) -> sqlx::Result<()> {
        let sql = "INSERT INTO dlock_ended SELECT unnest($2) WHERE $1 IS NOT NULL ON CONFLICT DO NOTHING RETURNING seq";
        numbers(link, sql, tickets).await?;
        // Read after that has committed, so a waiter either sees the ending or is seen here.
        let sql = "SELECT seq FROM unnest($1, $2) asked (name, seq) JOIN dlock_tickets USING (name, seq) WHERE awaited";
        let news: Vec<_> =
            numbers(link, sql, tickets).await?.into_iter().map(watches::ended).collect();
        if news.is_empty() { Ok(()) } else { Self::announce(link, &news).await }
    }

    async fn await_tickets(link: &mut Link<Self>, tickets: &[At<'_>]) -> sqlx::Result<Vec<i64>> {
        // A crash that loses this flag also makes every waiter check, so it need not be durable.
        let sql = "UPDATE dlock_tickets t SET awaited = true
                   FROM unnest($1, $2) asked (name, seq), LATERAL (
                       SELECT name, seq FROM dlock_tickets WHERE name = asked.name AND seq = asked.seq
                       FOR NO KEY UPDATE SKIP LOCKED) free
                   WHERE t.name = free.name AND t.seq = free.seq
                     AND set_config('synchronous_commit', 'off', true) IS NOT NULL
                   RETURNING t.seq";
        let flagged = numbers(link, sql, tickets).await?;
        let tickets: Vec<_> =
            tickets.iter().filter(|at| flagged.contains(&at.seq)).copied().collect();
        Self::present(link, &tickets).await
    }

    async fn announce(link: &mut Link<Self>, news: &[String]) -> sqlx::Result<()> {
        let sql = "SELECT pg_notify('dlock_news', unnest($1))";
        query(link.settings.sql(sql)).bind(news).execute(&mut link.connection).await.map(drop)
    }

    async fn mark(link: &mut Link<Self>, tickets: &[At<'_>], keep: Duration) -> sqlx::Result<()> {
        let sql = concat!(
            "INSERT INTO dlock_marks AS m
             SELECT t.name, t.id, clock_timestamp() + $3 * interval '1 microsecond'
             FROM (SELECT DISTINCT * FROM unnest($1, $2) given (name, seq)) asked
             JOIN dlock_tickets t USING (name, seq) WHERE ",
            left!(),
            " > 0 ORDER BY t.name FOR KEY SHARE OF t
             ON CONFLICT (name) DO UPDATE SET id = excluded.id, expires = greatest(m.expires, excluded.expires)"
        );
        let (names, seqs) = columns(tickets);
        query(link.settings.sql(sql))
            .bind(names)
            .bind(seqs)
            .bind(micros(keep))
            .execute(&mut link.connection)
            .await
            .map(drop)
    }

    async fn marks(
        link: &mut Link<Self>,
        names: &[&[u8]],
    ) -> sqlx::Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let sql = "SELECT name, id FROM dlock_marks WHERE name = ANY($1) AND expires > now()";
        query_as(link.settings.sql(sql)).bind(names).fetch_all(&mut link.connection).await
    }

    async fn names(
        link: &mut Link<Self>,
        start: &[u8],
        end: &[u8],
        most: i64,
    ) -> sqlx::Result<Vec<Vec<u8>>> {
        let sql = "SELECT DISTINCT name FROM dlock_tickets WHERE name >= $1 AND name < $2 ORDER BY name LIMIT $3";
        query_scalar(link.settings.sql(sql))
            .bind(start)
            .bind(end)
            .bind(most)
            .fetch_all(&mut link.connection)
            .await
    }

    async fn dead(link: &mut Link<Self>, most: i64) -> sqlx::Result<Vec<(Vec<u8>, i64)>> {
        let sql =
            concat!("SELECT name, seq FROM dlock_tickets t WHERE ", left!(), " <= 0 LIMIT $1");
        query_as(link.settings.sql(sql)).bind(most).fetch_all(&mut link.connection).await
    }

    async fn purge(link: &mut Link<Self>, most: i64) -> sqlx::Result<u64> {
        let mut deleted = 0;
        for sql in [
            "DELETE FROM dlock_leases WHERE id = ANY(ARRAY(
                 SELECT id FROM dlock_leases WHERE expires < statement_timestamp() LIMIT $1 FOR UPDATE SKIP LOCKED))",
            "DELETE FROM dlock_marks WHERE name = ANY(ARRAY(
                 SELECT name FROM dlock_marks WHERE expires < statement_timestamp() LIMIT $1 FOR UPDATE SKIP LOCKED))",
            "DELETE FROM dlock_ended WHERE seq = ANY(ARRAY(
                 SELECT seq FROM dlock_ended EXCEPT SELECT seq FROM dlock_tickets LIMIT $1))",
        ] {
            deleted += query(link.settings.sql(sql)).bind(most).execute(&mut link.connection).await?.rows_affected();
        }
        Ok(deleted)
    }

    async fn pin(
        connection: &mut PgConnection,
        settings: &Settings,
        at: At<'_>,
        id: &[u8],
    ) -> sqlx::Result<bool> {
        // A key share lets the row be flagged as awaited. A stricter limit of the user's own stands.
        let sql = "SELECT set_config('idle_in_transaction_session_timeout', least($4, nullif(
                       date_part('epoch', current_setting('idle_in_transaction_session_timeout')::interval) * 1000, 0))::int8::text, true)
                   FROM dlock_tickets WHERE name = $1 AND seq = $2 AND id = $3 FOR KEY SHARE";
        let pin = query(settings.sql(sql))
            .bind(at.name)
            .bind(at.seq)
            .bind(id)
            .bind(settings.pin_limit.as_millis() as i64);
        match pin.fetch_optional(connection).await {
            // The row was deleted after the transaction's snapshot.
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some("40001") => {
                Ok(false)
            }
            found => Ok(found?.is_some()),
        }
    }
}
