#[dlock::lock(wait = "1s")]
async fn no_prefix() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock("p")]
async fn unnamed() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", wiat = "1s")]
async fn unknown() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", wait = "1s", wait = "2s")]
async fn repeated() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", wait = "2 parsecs")]
async fn bad_unit() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", wait = 5)]
async fn bare_number() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", lease)]
async fn no_value() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", shared = true)]
async fn flag_with_value() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", keys = 1)]
async fn keys_without_list() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", on_busy = ignore)]
async fn bad_choice() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", shared, permits = 2)]
async fn two_modes() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", once = "1h", striped = 4)]
async fn striped_once() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", on_busy = skip, fallback = other)]
async fn two_answers() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", on_busy = skip, spin = spin())]
async fn spin_without_wait() -> dlock::Result<()> {
    Ok(())
}

#[dlock::lock(prefix = "p", all = [])]
async fn nothing_to_lock() -> dlock::Result<()> {
    Ok(())
}

fn main() {}
