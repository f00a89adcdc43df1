//! Waiting, on the caller's runtime if there is one and otherwise on the library's.

use crate::host::Host;
use crate::{Error, Result};
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;
use tokio::runtime::Handle;
use tokio::time::{Instant, Sleep};

/// When a wait ends.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Deadline {
    Now,
    At(Instant),
    Never,
}

impl Deadline {
    pub(crate) fn after(wait: Option<Duration>) -> Self {
        match wait {
            Some(Duration::ZERO) => Self::Now,
            Some(wait) => Self::At(Instant::now() + wait),
            None => Self::Never,
        }
    }

    pub(crate) fn left(self) -> Duration {
        match self {
            Self::Now => Duration::ZERO,
            Self::At(end) => end.saturating_duration_since(Instant::now()),
            Self::Never => Duration::MAX,
        }
    }

    pub(crate) fn has_passed(self) -> bool {
        self.left().is_zero()
    }

    /// Sleeps for `span`, or until the deadline if that comes first.
    pub(crate) async fn sleep(self, span: Duration) {
        match span.min(self.left()) {
            Duration::ZERO => {}
            span => sleep(span).await,
        }
    }
}

pub(crate) fn sleep(span: Duration) -> Sleep {
    let _context = Handle::try_current().is_err().then(|| Host::library().runtime().enter());
    tokio::time::sleep(span)
}

/// Gives the future's output, or `None` after `limit`. One that is ready at once costs no timer.
pub(crate) async fn timeout<F: Future>(limit: Duration, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    let mut timer = pin!(async { sleep(limit).await });
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => timer.as_mut().poll(cx).map(|()| None),
    })
    .await
}

pub(crate) async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, call).await.unwrap_or_else(|| Err(no_answer(limit)))
}

pub(crate) fn no_answer(limit: Duration) -> Error {
    let limit = humantime::format_duration(limit);
    Error::unavailable(format!("the server did not answer within {limit}"))
}

/// The pause after the given number of failed requests in a row.
pub(crate) fn backoff(failures: u32) -> Duration {
    let spin = crate::Spin::exponential(Duration::from_millis(5)).cap(Duration::from_millis(250));
    spin.jitter(0.5).delay(failures).unwrap_or_default()
}
