//! Names are any text, compared byte for byte.

use super::prelude::*;
use dlock_core::limits::KEY_BYTES;

#[rustfmt::skip]
const SIMILAR: &[&str] = &[
    // Paths and prefixes.
    "a", "a/b", "a/", "a//b", "/a", "/", ".", "..", "a/..", "a:", "a:b", "a0", "zookeeper",
    // What a backend might call its own keys.
    "a:queue", "a:q", "a:lock", "a:token", "a:mark", "{a}", "{a}:queue", "{a}b", "{}", "a{", "}a{",
    // What a collation or an escape might fold.
    "A", "a ", " a", "á", "a\u{301}", "ß", "ss", "🔒", "🔑", "a%2Fb", "a%2fb", "%", "_", "a\0", "\0",
    // What a script, a pattern or a statement might read.
    "*", "?", "[a]", "\\", "'", "\"", "a\r\nb", "'; --", "$1", "\u{1b}[0m", "\u{ffff}",
];

pub(super) fn similar_names() -> Vec<String> {
    let long = ["x", "y"].map(|last| "/".repeat(KEY_BYTES - 1) + last);
    SIMILAR.iter().copied().map(String::from).chain(long).collect()
}

pub async fn similar_names_are_independent(lab: &Lab) {
    let _turn = lab.heavy().await;
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let names = similar_names();
    for order in [names.clone(), names.into_iter().rev().collect()] {
        let mut guards = Vec::new();
        for name in &order {
            assert!(b.finds_free(name).await, "{name:?} is blocked by another name");
            guards.push((name, a.hold(name).await));
        }
        for (name, guard) in guards {
            assert!(!b.finds_free(name).await, "{name:?} was freed with another name");
            guard.release().await.expect("a release");
        }
    }
}

pub async fn namespaces_are_independent(lab: &Lab) {
    let mut guards = Vec::new();
    for suffix in ["", "a", "A", ".a"] {
        let namespace = format!("{}{suffix}", lab.namespace);
        let client = lab.client_with(lab.builder().namespace(namespace.as_str())).await;
        for key in ["key", "akey"] {
            let guard = client.try_lock(key).await.expect("an answer");
            guards.push(guard.unwrap_or_else(|| panic!("{key} is busy in {namespace}")));
        }
    }
    for guard in guards {
        guard.release().await.expect("a release");
    }
}

pub async fn a_thousand_names_are_held_at_once(lab: &Lab) {
    let _turn = lab.heavy().await;
    let (a, b) = tokio::join!(lab.client(), lab.client());
    let names: Vec<_> = (0..1000).map(|index| format!("name:{index}")).collect();
    let mut guards = Vec::new();
    for names in names.chunks(200) {
        guards.extend(join_all(names.iter().map(|name| a.hold(name))).await);
        let free = join_all(names.iter().map(|name| b.finds_free(name))).await;
        assert!(!free.contains(&true), "a held name was granted again");
    }
    for released in join_all(guards.into_iter().map(|guard| guard.release())).await {
        released.expect("a release");
    }
}
