//! Connecting, with or without TLS.

use crate::errors::ZkResult;
use dlock_core::backend::Tls;
use dlock_core::{Error, Result};
use zookeeper_client::{Client, Connector};

/// Applies the URL's TLS options. A connector of the user's own keeps its certificates unless the
/// URL names files.
#[cfg(feature = "tls")]
pub(crate) fn configure(connector: Connector, tls: Tls, users_own: bool) -> Result<Connector> {
    // The client takes the process's provider, which rustls will not choose among several.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    if users_own && tls.ca.is_none() && tls.identity.is_none() {
        return Ok(connector);
    }
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let ca = tls.ca.as_deref().map(text).unwrap_or_else(|| {
        let roots = rustls_native_certs::load_native_certs().certs;
        roots.iter().map(|der| pem::encode(&pem::Pem::new("CERTIFICATE", der.to_vec()))).collect()
    });
    let invalid = |name: &str, error| Error::config(format!("{name} cannot be used: {error}"));
    let options = zookeeper_client::TlsOptions::new().with_pem_ca(&ca);
    let mut options = options.map_err(|error| invalid("`tls_ca`", error))?;
    if let Some((cert, key)) = tls.identity {
        let identified = options.with_pem_identity(&text(&cert), &text(&key));
        options = identified.map_err(|error| invalid("`tls_cert` and `tls_key`", error))?;
    }
    Ok(connector.with_tls(options))
}

#[cfg(not(feature = "tls"))]
pub(crate) fn configure(_: Connector, _: Tls, _: bool) -> Result<Connector> {
    Err(Error::config("TLS needs the `tls` feature"))
}

pub(crate) async fn connect(connector: Connector, hosts: &str, secure: bool) -> ZkResult<Client> {
    match secure {
        #[cfg(feature = "tls")]
        true => connector.secure_connect(hosts).await,
        _ => connector.connect(hosts).await,
    }
}
