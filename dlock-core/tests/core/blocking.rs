use crate::{kind, ms};
use dlock_core::{Error, ErrorKind, Locker, Spin};
use dlock_local::LocalBackend;
use std::sync::mpsc;

#[tokio::test]
async fn a_blocking_wait_ends_even_inside_async_code() {
    let backend = LocalBackend::new();
    let (locks, other) = (Locker::new(backend.another_client()), Locker::new(backend));
    let _guard = other.lock("k").await.unwrap();
    assert_eq!(
        kind(locks.lock("k").wait(ms(5)).spin(Spin::fixed(ms(1))).blocking()),
        ErrorKind::Busy
    );
    // More requests than a task's budget, with no chance to yield.
    for _ in 0..300 {
        locks.lock("free").run_blocking(|_| Ok::<_, Error>(())).unwrap();
    }
    assert_eq!(kind(locks.lock("k").wait(ms(5)).blocking()), ErrorKind::Busy);
}

#[test]
fn the_busy_handler_hears_the_final_key_and_the_holder_once_for_each_request() {
    let (backend, (tell, heard)) = (LocalBackend::new(), mpsc::channel());
    let other = Locker::new(backend.another_client());
    let builder = Locker::builder().on_busy(move |key, holder| {
        tell.send(format!("{key} {}", holder.unwrap().label().unwrap())).unwrap();
    });
    let locks = builder.build(backend).unwrap();
    let _guard = other.lock("k:#0").label("job").blocking().unwrap();
    assert!(locks.block_on(locks.try_lock("k:#0")).unwrap().is_none());
    assert!(locks.lock("k:7").striped(1).spin(Spin::fixed(ms(1)).attempts(3)).blocking().is_err());
    assert!(locks.lock_all(["a", "k:#0"]).wait(ms(1)).blocking().is_err());
    assert!(locks.lock("").blocking().is_err() && locks.lock("a").blocking().is_ok());
    assert_eq!(heard.try_iter().collect::<Vec<_>>(), ["k:#0 job"; 3]);
}
