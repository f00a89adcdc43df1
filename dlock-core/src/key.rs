//! Lock names, and the builder that makes them from parts.

use crate::limits::KEY_BYTES;
use crate::{Error, ErrorKind, KeyPart, Result};
use std::borrow::Cow;
use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

const DELIMITER: &str = ":";
const ESCAPE: char = '\\';

/// A lock's name: any UTF-8 of 1 to 512 bytes, compared byte for byte.
///
/// A string converts to a key as it is. [`key!`](crate::key!) and [`Key::builder`] make one from
/// parts. A key that breaks a limit is refused when it is used.
#[derive(Clone)]
pub struct Key {
    name: Arc<str>,
    /// The lengths of the prefix, and of the prefix and the delimiter after it.
    prefix: u16,
    stem: u16,
    flaw: Option<Flaw>,
}

#[derive(Clone, Copy, Debug)]
enum Flaw {
    Delimiter,
    Format,
}

impl Key {
    /// Starts a key. The prefix is used as it is, and labels the key's metrics.
    pub fn builder(prefix: impl AsRef<str>) -> KeyBuilder {
        let mut name = String::with_capacity(64);
        name.push_str(prefix.as_ref());
        KeyBuilder { prefix: name.len(), name, delimiter: DELIMITER.into(), parts: 0, flaw: None }
    }

    /// The whole name.
    pub fn as_str(&self) -> &str {
        &self.name
    }

    /// The builder's prefix, or what a string has before its first `:`. May be empty.
    pub fn prefix(&self) -> &str {
        &self.name[..self.prefix.into()]
    }

    pub(crate) fn check(&self) -> Result<()> {
        let message: Cow<str> = match (self.flaw, self.name.len()) {
            (Some(Flaw::Delimiter), _) => {
                "a key's delimiter comes before its parts, and is 1 to 8 \
                                           bytes with no letter, digit or backslash"
                    .into()
            }
            (Some(Flaw::Format), _) => "a part of the key failed to format".into(),
            (None, 0) => "the key is empty".into(),
            (None, 1..=KEY_BYTES) => return Ok(()),
            (None, bytes) => format!("the key has {bytes} bytes; the limit is {KEY_BYTES}").into(),
        };
        Err(Error::new(ErrorKind::InvalidKey, message).for_key(self))
    }

    /// The prefix and delimiter, `#`, and the whole name's CRC-32 modulo `stripes`.
    pub(crate) fn stripe(&self, stripes: u32) -> Self {
        let stripe = crc32fast::hash(self.name.as_bytes()) % stripes;
        let name = format!("{}#{stripe}", &self.name[..self.stem.into()]);
        Self { name: name.into(), ..*self }
    }

    fn new(name: &str, prefix: usize, stem: usize, flaw: Option<Flaw>) -> Self {
        // A longer name is refused, so its prefix does not matter.
        let (prefix, stem) = if name.len() > KEY_BYTES { (0, 0) } else { (prefix, stem) };
        Self { name: name.into(), prefix: prefix as u16, stem: stem as u16, flaw }
    }
}

impl From<&str> for Key {
    fn from(name: &str) -> Self {
        let colon = name.bytes().position(|byte| DELIMITER.as_bytes() == [byte]);
        let (prefix, stem) = colon.map_or((0, 0), |at| (at, at + 1));
        Self::new(name, prefix, stem, None)
    }
}

impl From<&&str> for Key {
    fn from(name: &&str) -> Self {
        (*name).into()
    }
}

impl From<String> for Key {
    fn from(name: String) -> Self {
        name.as_str().into()
    }
}

impl From<&String> for Key {
    fn from(name: &String) -> Self {
        name.as_str().into()
    }
}

impl From<&Key> for Key {
    fn from(key: &Key) -> Self {
        key.clone()
    }
}

impl AsRef<str> for Key {
    fn as_ref(&self) -> &str {
        &self.name
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.name, &other.name) || self.name == other.name
    }
}

impl Eq for Key {}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Key {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.name.cmp(&other.name)
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

/// Joins a prefix and parts with a delimiter, so that different parts never give one name.
///
/// Inside a part, a backslash goes before each backslash and each character of the delimiter.
/// `None` is written `\N`.
#[derive(Clone, Debug)]
#[must_use]
pub struct KeyBuilder {
    name: String,
    prefix: usize,
    delimiter: Cow<'static, str>,
    parts: usize,
    flaw: Option<Flaw>,
}

impl KeyBuilder {
    /// Replaces `:`. It comes before any part, and is 1 to 8 bytes with no letter, digit or
    /// backslash.
    pub fn delimiter(mut self, delimiter: impl Into<Cow<'static, str>>) -> Self {
        self.delimiter = delimiter.into();
        if self.parts > 0
            || !(1..=8).contains(&self.delimiter.len())
            || self.delimiter.contains(|c: char| c.is_alphanumeric() || c == ESCAPE)
        {
            self.flaw = Some(Flaw::Delimiter);
        }
        self
    }

    /// Adds a part.
    pub fn part(mut self, part: &(impl KeyPart + ?Sized)) -> Self {
        self.push(part);
        self
    }

    /// Adds a part in place, as implementations of [`KeyPart`] do.
    pub fn push(&mut self, part: &(impl KeyPart + ?Sized)) {
        part.write_to(self);
    }

    /// Makes the key.
    pub fn build(self) -> Key {
        let stem = self.prefix + if self.parts > 0 { self.delimiter.len() } else { 0 };
        let stem = if self.flaw.is_some() { self.prefix } else { stem };
        Key::new(&self.name, self.prefix, stem, self.flaw)
    }

    pub(crate) fn push_text(&mut self, text: impl fmt::Display) {
        self.push_marker("");
        if write!(Escaped(self), "{text}").is_err() {
            self.flaw = Some(Flaw::Format);
        }
    }

    /// Adds a part that no text can equal, since text never has a backslash before a letter.
    pub(crate) fn push_marker(&mut self, marker: &str) {
        self.parts += 1;
        self.name.push_str(&self.delimiter);
        self.name.push_str(marker);
    }
}

struct Escaped<'a>(&'a mut KeyBuilder);

impl Write for Escaped<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let KeyBuilder { name, delimiter, .. } = self.0;
        for c in text.chars() {
            if !c.is_ascii_alphanumeric() && (c == ESCAPE || delimiter.contains(c)) {
                name.push(ESCAPE);
            }
            name.push(c);
        }
        Ok(())
    }
}

/// Makes a [`Key`] from a prefix and parts, which it borrows.
///
/// ```
/// assert_eq!(dlock_core::key!("order", 7, "a:b").as_str(), r"order:7:a\:b");
/// ```
#[macro_export]
macro_rules! key {
    ($prefix:expr $(, $part:expr)* $(,)?) => {{
        let key = $crate::Key::builder(&$prefix)$(.part(&$part))*.build();
        key
    }};
}
