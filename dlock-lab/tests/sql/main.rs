//! The SQL backends, on real servers.

mod conformance;
