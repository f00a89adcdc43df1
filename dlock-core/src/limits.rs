//! The bounds beyond which a request is refused.

use crate::{Error, Result};
use humantime::format_duration;
use std::ops::RangeInclusive;
use std::time::Duration;

/// The longest key, in bytes.
pub const KEY_BYTES: usize = 512;
/// The most keys in one `lock_all`.
pub const MAX_KEYS: usize = 10_000;
/// The longest label or namespace, in bytes.
pub const LABEL_BYTES: usize = 64;
/// The most permits of one key.
pub const MAX_PERMITS: u32 = 1_000_000;
/// The shortest lease. A server may raise it.
pub const MIN_LEASE: Duration = Duration::from_millis(100);
/// The longest lease.
pub const MAX_LEASE: Duration = Duration::from_secs(24 * 60 * 60);
/// The longest wait, `max_hold`, spin interval, timeout or `once` mark.
pub const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 60 * 60);

pub(crate) fn check_lease(lease: Duration) -> Result<()> {
    check("lease", lease, MIN_LEASE..=MAX_LEASE)
}

pub(crate) fn check_wait(wait: Duration) -> Result<()> {
    check("wait", wait, Duration::ZERO..=MAX_DURATION)
}

pub(crate) fn check_positive(name: &str, value: Duration) -> Result<()> {
    check(name, value, Duration::from_millis(1)..=MAX_DURATION)
}

fn check(name: &str, value: Duration, range: RangeInclusive<Duration>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let show = |span: Duration| match span {
        MAX_DURATION => "366days".to_owned(),
        _ => format_duration(span).to_string(),
    };
    let (least, most, value) = (show(*range.start()), show(*range.end()), show(value));
    Err(Error::config(format!("`{name}` must be from {least} to {most}, not {value}")))
}
