//! Compiles and runs the Rust examples of the README and the pages under `docs/`.

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../docs/macro.md")]
mod macro_page {}

#[doc = include_str!("../../docs/redis.md")]
mod redis_page {}

#[doc = include_str!("../../docs/locks.md")]
mod locks_page {}

#[doc = include_str!("../../docs/leases.md")]
mod leases_page {}

#[doc = include_str!("../../docs/metrics.md")]
mod metrics_page {}

#[doc = include_str!("../../docs/nesting.md")]
mod nesting_page {}

#[doc = include_str!("../../docs/inspecting.md")]
mod inspecting_page {}

#[doc = include_str!("../../docs/testing.md")]
mod testing_page {}

#[cfg(feature = "etcd")]
#[doc = include_str!("../../docs/etcd.md")]
mod etcd_page {}

#[cfg(feature = "zk")]
#[doc = include_str!("../../docs/zookeeper.md")]
mod zookeeper_page {}

#[cfg(feature = "postgres")]
#[doc = include_str!("../../docs/sql.md")]
mod sql_page {}

#[cfg(feature = "postgres")]
#[doc = include_str!("../../docs/transactions.md")]
mod transactions_page {}

#[doc = include_str!("../../README.zh-CN.md")]
mod readme_zh {}
