//! The suite on backends that need no server, and the tests of the suite's own tools.

mod local;
mod minimal;
mod planted;
mod proxy;
