struct AppError;

async fn gives_text(_id: u64) -> dlock::Result<String> {
    Ok(String::new())
}

async fn takes_text(_id: &str) -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", fallback = gives_text)]
async fn fallback_result(#[key] id: u64) -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", fallback = takes_text)]
async fn fallback_parameter(#[key] id: u64) -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", on_busy = skip)]
async fn skipped_number() -> dlock::Result<u64> {
    Ok(1)
}

#[dlock::lock(prefix = "p", once = "1h")]
async fn number_once() -> dlock::Result<u64> {
    Ok(1)
}

#[dlock::lock(prefix = "p")]
async fn foreign_error() -> Result<(), AppError> {
    Ok(())
}

#[dlock::lock(prefix = "p")]
async fn not_a_result() -> u64 {
    1
}

#[dlock::lock(prefix = "p")]
async fn not_a_part(#[key] price: f64) -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", locker = "redis://")]
async fn not_a_locker() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p")]
async fn mistake_in_body() -> dlock::Result<u64> {
    let count: u64 = "one";
    Ok(count)
}

fn main() {}
