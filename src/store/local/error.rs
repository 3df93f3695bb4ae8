//! This file defines the local store's error, and tells damage apart from other failures.

use std::fs::TryLockError;
use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another xdelay is using it: stop that one, or give this one its own --data-dir")]
    Locked,
    #[error(
        "it has format {0}, from a later xdelay: run that version or a newer one. If none has run here, the folder is damaged: use `xdelay salvage`"
    )]
    Newer(u32),
    #[error(
        "it is damaged ({0}): `xdelay salvage` writes what can be read to an export, for an empty folder to import"
    )]
    Damaged(&'static str),
    #[error(
        "{0}: check --data-dir, its owner and permissions, and the free space on its disk. If the disk has bad blocks, use `xdelay salvage`"
    )]
    Io(io::Error),
    #[error("{0}: if the folder is damaged, use `xdelay salvage`")]
    Redb(Box<redb::Error>),
    /// A commit is refused because an earlier one failed with this error.
    #[error("{0}")]
    Earlier(String),
}

impl Error {
    /// Returns true if a repair may help. Any error of redb counts, because redb fails in ways of
    /// its own once it has been refused a damaged page.
    pub(super) fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged(_) | Self::Redb(_))
    }
}

impl From<TryLockError> for Error {
    fn from(error: TryLockError) -> Self {
        match error {
            TryLockError::WouldBlock => Self::Locked,
            TryLockError::Error(error) => error.into(),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => {
                Self::Damaged("a file is cut short, or fails a checksum")
            }
            _ => Self::Io(error),
        }
    }
}

macro_rules! from_redb {
    ($($error:ident),*) => {$(
        impl From<redb::$error> for Error {
            fn from(error: redb::$error) -> Self {
                match redb::Error::from(error) {
                    redb::Error::Io(error) => error.into(),
                    redb::Error::Corrupted(_) => Self::Damaged("its tables fail a check"),
                    error => Self::Redb(error.into()),
                }
            }
        }
    )*};
}

from_redb!(
    CommitError,
    CursorError,
    DatabaseError,
    StorageError,
    TableError,
    TransactionError
);

impl From<redb::BackendError> for Error {
    fn from(error: redb::BackendError) -> Self {
        redb::StorageError::from(error).into()
    }
}
