//! Real servers for tests and benchmarks, each on loopback ports and in a directory of its own.

mod certificates;
mod port;
mod process;
mod redis;

pub use self::redis::Redis;
pub use certificates::Certificates;
pub use port::Port;
pub use process::Process;
