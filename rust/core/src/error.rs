//! What can go wrong, sorted by what the caller can do about it.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The arguments or rows are unacceptable. Nothing changed.
    #[error("{0}")]
    Refused(String),
    /// A slot that does not exist, or holds no row.
    #[error("{0}")]
    Index(String),
    /// The table holds nothing that this request could return. Later it may.
    #[error("{0}")]
    Empty(String),
    /// Other processes hold what the call needs.
    #[error("{0}")]
    Busy(String),
    /// The file is not a whole table of a known format.
    #[error("{0}")]
    Damaged(String),
    #[error("{action}: {source}")]
    Io { action: String, source: io::Error },
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn damaged(what: impl std::fmt::Display) -> Self {
        Self::Damaged(format!("The table is damaged: {what}."))
    }

    /// The file passes its checksums, but has something that this release does not know.
    pub(crate) fn newer(what: impl std::fmt::Display) -> Self {
        Self::Damaged(format!("This table is from a newer rlrs: {what}. Upgrade rlrs."))
    }
}

/// Names the action that an operating-system error interrupted.
pub(crate) trait During<T> {
    fn during(self, action: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for std::result::Result<T, E> {
    fn during(self, action: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|source| Error::Io { action: action(), source: source.into() })
    }
}

/// Returns `Error::Refused` with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::Error::Refused(format!($($message)*)))
    };
}
pub(crate) use refuse;
