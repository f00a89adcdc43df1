//! URLs.

use dlock::{ErrorKind, Locker};
use std::time::Duration;

#[tokio::test]
async fn local_lockers_are_isolated_and_clones_are_not() {
    let (one, other) = (dlock::local(), crate::send(dlock::connect("local://")).await.unwrap());
    let _guard = one.lock("a").await.unwrap();
    assert!(crate::is_locked(&one.clone(), "a").await);
    assert!(!crate::is_locked(&other, "a").await);
    assert!(!crate::is_locked(&dlock::local(), "a").await);
}

#[tokio::test]
async fn a_urls_options_override_the_builders() {
    let builder = Locker::builder().lease(Duration::from_secs(7));
    for (url, seconds) in [("local://", 7), ("local://?lease=9s", 9)] {
        let locks = dlock::connect_with(url, builder.clone()).await.unwrap();
        assert_eq!(locks.lock("a").await.unwrap().lease(), Duration::from_secs(seconds));
    }
}

#[test]
fn connecting_needs_no_runtime() {
    let locks = dlock::connect_blocking("local://").unwrap();
    assert!(locks.lock("a").blocking().unwrap().is_held());
}

#[test]
fn a_bad_url_is_refused_with_its_cause_and_without_its_password() {
    let cases = [
        ("memcache://app:hunter2@127.0.0.1", "unknown URL scheme \"memcache\"; expected one of"),
        ("app:hunter2@127.0.0.1", "no scheme"),
        ("", "no scheme"),
        ("local://?leese=hunter2", "no option \"leese\""),
        ("local://?lease=soon", "`lease` is invalid"),
        ("local://?lease=0s", "lease"),
        ("local://app:hunter2@shared", "no host or path"),
    ];
    for (url, cause) in cases {
        let error = dlock::connect_blocking(url).unwrap_err();
        let shown = format!("{error} {error:?}");
        assert_eq!(error.kind(), ErrorKind::Config, "{url}");
        assert!(shown.contains(cause) && !shown.contains("hunter2"), "{url}: {shown}");
    }
}
