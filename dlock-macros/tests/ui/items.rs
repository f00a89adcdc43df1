#[dlock::lock(prefix = "p")]
async fn forgotten_key(_id: u64) -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p")]
async fn mark_with_value(#[key(name)] _id: u64) -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p")]
async fn no_result() {
    println!();
}

#[dlock::lock(prefix = "p", guard = _id)]
async fn guard_hides_parameter(#[key] _id: u64) -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", on_lost = cancel)]
fn plain_cancel() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p")]
const fn constant() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p")]
struct NotAFunction;

#[derive(dlock::KeyPart)]
struct Unmarked {
    id: u64,
    note: String,
}

#[derive(dlock::KeyPart)]
struct Empty;

fn main() {}
