//! What a member's version means for locks.

use crate::link::Link;
use dlock_core::{Error, ErrorKind, Result};
use std::sync::Arc;

type Version = [u32; 3];

/// Refuses a member that is too old to take a client's own watch ids.
pub(crate) async fn require(link: &Arc<Link>) -> Result<()> {
    match read(link).await? {
        Some(version) if version < [3, 4, 0] => {
            Err(Error::config("this etcd is too old for dlock; upgrade it to 3.4 or later"))
        }
        _ => Ok(()),
    }
}

pub(crate) async fn warning(link: &Arc<Link>) -> Result<Option<String>> {
    let flawed =
        |version: &Version| *version < [3, 4, 31] || ([3, 5, 0]..[3, 5, 13]).contains(version);
    Ok(read(link).await?.filter(flawed).map(|[major, minor, patch]| {
        format!(
            "in etcd {major}.{minor}.{patch}, a leader that returns from a stall can revoke leases \
             that are in use; upgrade to 3.4.31, 3.5.13 or later"
        )
    }))
}

/// Gives `None` where the status is for administrators alone.
async fn read(link: &Arc<Link>) -> Result<Option<Version>> {
    match link.call(|to| async move { to.client.maintenance_client().status().await }).await {
        Ok(status) => {
            let numbers = status.version().split(['.', '-']).map_while(|part| part.parse().ok());
            Ok(numbers.take(3).collect::<Vec<u32>>().try_into().ok())
        }
        Err(error) if error.kind() == ErrorKind::Denied => Ok(None),
        Err(error) => Err(error),
    }
}
