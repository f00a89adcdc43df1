//! Compiles and runs the Rust examples of the README and the pages under `docs/`.

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../docs/macro.md")]
mod macro_page {}

#[doc = include_str!("../../docs/redis.md")]
mod redis_page {}
