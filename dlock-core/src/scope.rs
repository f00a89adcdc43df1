//! The holds that the running code is inside, and so may re-enter.

use crate::error::Loss;
use crate::held::{Held, Part};
use crate::shared::Shared;
use crate::{Key, Result};
use pin_project_lite::pin_project;
use std::cell::RefCell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use tokio::task;

thread_local! {
    /// Innermost last. Each level notes its task, since a runtime that is driven from inside a
    /// level polls unrelated tasks on this thread.
    static LEVELS: RefCell<Vec<(Held, Option<task::Id>)>> = const { RefCell::new(Vec::new()) };
}

/// Runs `work` inside the hold, which is lent to the thread meanwhile.
pub(crate) fn during<T>(held: &mut Option<Held>, work: impl FnOnce() -> T) -> T {
    struct Loan<'a>(&'a mut Option<Held>);

    impl Drop for Loan<'_> {
        fn drop(&mut self) {
            *self.0 = LEVELS.with_borrow_mut(Vec::pop).map(|(held, _)| held);
        }
    }

    let lent =
        held.take().map(|held| LEVELS.with_borrow_mut(|all| all.push((held, task::try_id()))));
    let _loan = lent.map(|()| Loan(held));
    work()
}

pub(crate) fn within<F: Future>(held: Held, future: F) -> Within<F> {
    Within { future, held: Some(held) }
}

pin_project! {
    pub(crate) struct Within<F> {
        #[pin]
        future: F,
        held: Option<Held>,
    }
}

impl<F: Future> Future for Within<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        during(this.held, || this.future.poll(cx))
    }
}

/// Whether the running code is inside no hold at all.
pub(crate) fn is_empty() -> bool {
    LEVELS.try_with(|levels| levels.borrow().is_empty()).unwrap_or(true)
}

/// The innermost hold of this key by this `Locker`. One that was released is passed over, and one
/// that was lost is an error.
pub(crate) fn find(shared: &Arc<Shared>, key: &Key) -> Result<Option<Part>> {
    let found = LEVELS.try_with(|levels| {
        for (held, task) in levels.borrow().iter().rev() {
            if Arc::ptr_eq(&held.shared, shared)
                && *task == task::try_id()
                && let Some(part) = held.part(key)
            {
                match part.ending(shared.now()) {
                    None => return Ok(Some(part.clone())),
                    Some(Loss::Released | Loss::Outer) => {}
                    Some(loss) => return Err(loss.error(key)),
                }
            }
        }
        Ok(None)
    });
    found.unwrap_or(Ok(None))
}
