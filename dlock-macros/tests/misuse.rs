//! Misuse of the macros is a compile error on the user's own line.
//!
//! `TRYBUILD=overwrite cargo test -p dlock-macros` rewrites the expected messages.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
