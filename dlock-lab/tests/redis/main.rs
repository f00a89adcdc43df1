//! The Redis backend, on real servers.

mod cluster;
mod conformance;
mod connect;
mod facade;
mod foreign;
mod layout;
mod recovery;
mod replicas;
mod sentinel;
mod server;
mod support;
mod tls;
