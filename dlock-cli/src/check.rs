//! `dlock check`.

use crate::exit::Exit;
use dlock::{Locker, key};
use std::io::{self, Write};
use std::time::Instant;

const CYCLES: usize = 9;

pub async fn check(locks: &Locker) -> Result<(), Exit> {
    let key = key!("dlock-check", uuid::Uuid::new_v4());
    let (mut trips, mut lease) = (Vec::new(), Default::default());
    for _ in 0..CYCLES {
        let start = Instant::now();
        let guard = locks.lock(&key).await?;
        trips.push(start.elapsed());
        lease = guard.lease();
        guard.release().await?;
    }
    trips.sort_unstable();
    let (warnings, mut out) = (locks.warnings().await?, io::stdout());
    writeln!(out, "backend: {}", locks.backend_name())?;
    writeln!(out, "round trip: {:.2?} to take a lock, the median of {CYCLES}", trips[CYCLES / 2])?;
    writeln!(out, "lease: {}", humantime::format_duration(lease))?;
    for warning in &warnings {
        writeln!(out, "warning: {}", warning.replace(char::is_control, " "))?;
    }
    if warnings.is_empty() {
        writeln!(out, "nothing unsafe found")?;
    }
    Ok(())
}
