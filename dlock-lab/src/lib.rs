//! Test servers, fault injection and benchmarks for dlock.

pub mod bench;
pub mod campaign;
pub mod clock;
pub mod example;
pub mod servers;
