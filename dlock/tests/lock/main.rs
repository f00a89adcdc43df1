//! The facade and its macros, on the in-process backend.

// The macros' output must not make warnings in users' code.
#![deny(unused)]

mod blocking;
mod connect;
mod example;
mod installed;
mod keys;
mod nesting;
mod options;
mod signatures;
mod traits;

use dlock::{ErrorKind, Locker};

/// An application's own error type.
#[derive(Debug, PartialEq)]
enum AppError {
    Lock(ErrorKind),
    Declined,
}

impl From<dlock::Error> for AppError {
    fn from(error: dlock::Error) -> Self {
        Self::Lock(error.kind())
    }
}

type Outcome<T = ()> = Result<T, AppError>;

const BUSY: AppError = AppError::Lock(ErrorKind::Busy);

async fn is_locked(locks: &Locker, key: &str) -> bool {
    locks.try_lock(key).await.unwrap().is_none()
}

fn on_new_runtime<T>(future: impl Future<Output = T> + Send) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

fn send<T: Send>(value: T) -> T {
    value
}
