//! The Redis backend, on real servers.

mod conformance;
mod connect;
mod facade;
mod foreign;
mod layout;
mod recovery;
mod server;
mod support;
