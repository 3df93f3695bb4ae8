//! This file names the files of the data folder, and opens them so that no other user can read
//! them.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// This file holds the format's number as text. It is also the folder's lock.
pub const FORMAT: &str = "format";
pub const TABLES: &str = "store.redb";
pub const TABLES_COPY: &str = "store.redb.new";
pub const JOURNALS: [&str; 2] = ["journal.0", "journal.1"];
pub const JOURNAL_END: &str = "journal.end";
pub const RESERVE: &str = "reserve";

/// Opens a file for reading and writing, and creates it if it is missing.
pub fn private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    options.mode(0o600).open(path)
}
