//! The README's first command.

use std::process::Command;

fn flash_sale(url: &str) -> (bool, String) {
    let output = Command::new(env!("CARGO"))
        .args(["run", "--quiet", "-p", "dlock-rs", "--example", "flash_sale"])
        .env("DLOCK_URL", url)
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn the_flash_sale_oversells_only_without_a_shared_lock() {
    let (success, text) = flash_sale("");
    let line = |start| text.lines().find(|line| line.starts_with(start)).expect(&text);
    assert!(success, "{text}");
    assert!(line("without a lock").contains("OVERSOLD"), "{text}");
    assert!(line("with #[dlock::lock]").ends_with("sold 10 of 10, none oversold"), "{text}");
    assert!(line("waits").contains("median"), "{text}");

    // Each connection to `local://` is isolated, so these buyers do not exclude each other.
    let (success, text) = flash_sale("local://");
    assert!(!success && text.matches("OVERSOLD").count() == 2, "{text}");

    // This build has no features, whichever the tests were built with.
    let (success, text) = flash_sale("redis://");
    assert!(!success && text.contains("redis:// URLs need the `redis` feature"), "{text}");
}
