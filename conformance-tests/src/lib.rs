//! The test suite that every dlock backend passes.

mod proxy;

pub use proxy::{Direction, Proxy, Traffic};
