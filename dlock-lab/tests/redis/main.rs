//! The Redis backend, on real servers.

mod connect;
mod foreign;
mod layout;
mod recovery;
mod support;
