//! Connecting to MySQL or MariaDB, and checking it.

use crate::dialect::{Link, Statements};
use crate::errors::{convert, no_tables, not_durable, standby};
use crate::settings::{Settings, host};
use dlock_core::backend::Endpoint;
use dlock_core::{Error, Result};
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};
use sqlx::{ConnectOptions, MySql, query_as, query_scalar, raw_sql};
use std::sync::Arc;

pub fn options(endpoint: &mut Endpoint) -> Result<MySqlConnectOptions> {
    let (name, port) = host(endpoint)?;
    if endpoint.path.is_empty() {
        return Err(Error::config("a mysql:// URL names its database, as in mysql://host/shop"));
    }
    let options = MySqlConnectOptions::new().host(name).port(port.unwrap_or(3306));
    let mut options = options.database(&endpoint.path).disable_statement_logging();
    if let Some(user) = &endpoint.user {
        options = options.username(user);
    }
    if let Some(password) = &endpoint.password {
        options = options.password(password);
    }
    if let Some(tls) = endpoint.take_tls()? {
        options = options.ssl_mode(MySqlSslMode::VerifyIdentity);
        if let Some(ca) = tls.ca {
            options = options.ssl_ca_from_pem(ca);
        }
        if let Some((cert, key)) = tls.identity {
            options = options.ssl_client_cert_from_pem(cert).ssl_client_key_from_pem(key);
        }
    }
    Ok(options)
}

pub async fn connect(
    options: &MySqlConnectOptions,
    settings: &Arc<Settings>,
) -> Result<Link<MySql>> {
    let mut connection = options.connect().await.map_err(convert)?;
    let sql = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
               SET SESSION autocommit = 1, innodb_lock_wait_timeout = 1";
    raw_sql(sql).execute(&mut connection).await.map_err(convert)?;
    let sql = "SELECT @@read_only NOT IN ('0', 'OFF'), @@innodb_flush_log_at_trx_commit IN (1, 3)";
    match query_as(sql).fetch_one(&mut connection).await.map_err(convert)? {
        (true, _) => Err(standby()),
        (_, false) if !settings.allow_non_durable => {
            Err(not_durable("`innodb_flush_log_at_trx_commit = 1`"))
        }
        _ => Ok(Link { connection, settings: settings.clone() }),
    }
}

pub async fn prepare(
    options: &MySqlConnectOptions,
    settings: &Arc<Settings>,
) -> Result<Vec<Link<MySql>>> {
    let mut link = connect(options, settings).await?;
    let probe = "SELECT COUNT(*) FROM JSON_TABLE('[1]', '$[*]' COLUMNS (n INT PATH '$')) probe";
    if let Err(sqlx::Error::Database(_)) = raw_sql(probe).execute(&mut link.connection).await {
        return Err(Error::config(
            "the database is too old; dlock needs MySQL 8.0.4 or MariaDB 10.6",
        ));
    }
    // The gates are filled last, so they show that the whole schema is there.
    let probe = query_scalar(settings.sql("SELECT COUNT(*) = 1024 FROM dlock_gates"));
    if !probe.fetch_one(&mut link.connection).await.unwrap_or(false) {
        let create = raw_sql(settings.sql(MySql::SCHEMA)).execute(&mut link.connection).await;
        create.map_err(|error| no_tables(&convert(error)))?;
    }
    Ok(vec![link])
}
