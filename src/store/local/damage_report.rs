//! This file reports the messages that damage has cost, and keeps what is left of them.
//!
//! Each repair leaves two files in the folder `damaged`. `TIME-COUNT.jsonl` has a line for each of
//! its COUNT lost messages, and `TIME-COUNT.pages` has the damaged pages as they were.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;

use super::error::Error;
use super::files::private_file;
use super::format::Location;
use super::raw_reader::RawReader;
use super::row::Row;
use crate::clock;
use crate::message::{Receipt, Target};

const FOLDER: &str = "damaged";
const UNFINISHED: &str = "unfinished";

static REPAIRS: AtomicU64 = AtomicU64::new(0);

/// A loss is one line of a report. It describes something unreadable, as far as that is known.
#[derive(Debug, Default, Serialize)]
pub struct Loss {
    pub cause: &'static str,
    /// The loss is known to have cost this many messages.
    pub messages: u64,
    pub receipt: Option<String>,
    pub vhost: Option<String>,
    pub exchange: Option<String>,
    pub due: Option<String>,
    pub id: Option<String>,
    /// This is what is left of the stored message. The bytes end with the body.
    pub bytes_base64: Option<String>,
}

/// A message is lost if its row or its body is damaged.
pub struct LostMessage {
    pub location: Location,
    /// The row is here if it can still be decoded. It may have failed its checksum.
    pub row: Option<Row>,
    /// This is what is left of the row and the body, unchecked, with zeros for missing pieces.
    pub remains: Vec<u8>,
    /// This is true if the message's receipt is known not to be the one of its sequence.
    pub has_explicit_receipt: bool,
}

/// A repair writes its list of losses through this report.
pub struct DamageReport {
    folder: PathBuf,
    list: BufWriter<File>,
    messages: u64,
}

impl LostMessage {
    /// Describes a message whose row is sound. `body` is what is left of a body that is stored
    /// apart.
    pub fn with_row(row: Row, body: &[u8]) -> Self {
        Self {
            location: Location::without_hashes(row.target_id, row.entry()),
            remains: [&row.encoded, body].concat(),
            has_explicit_receipt: row.explicit_receipt.is_some(),
            row: Some(row),
        }
    }
}

impl Loss {
    pub fn new(cause: &'static str, messages: u64, target: Option<&Target>) -> Self {
        Self {
            cause,
            messages,
            vhost: target.map(|it| it.vhost.to_string()),
            exchange: target.map(|it| it.exchange.to_string()),
            ..Self::default()
        }
    }

    /// Describes a lost message. The store's id, if it is known, is the origin of its receipt.
    pub fn of(lost: &LostMessage, target: Option<&Target>, store_id: Option<u64>) -> Self {
        let (row, number) = (lost.row.as_ref(), lost.location.entry.sequence);
        let origin = store_id.filter(|_| !lost.has_explicit_receipt);
        let implicit = origin.map(|origin| Receipt { origin, number });
        let receipt = row.and_then(|it| it.explicit_receipt).or(implicit);
        let id = row.and_then(|it| it.id.as_deref());
        Self {
            receipt: receipt.map(|it| it.to_string()),
            due: Some(clock::format(lost.location.entry.time)),
            id: id.map(|id| String::from_utf8_lossy(id).into()),
            bytes_base64: (!lost.remains.is_empty()).then(|| STANDARD.encode(&lost.remains)),
            ..Self::new("the message is damaged", 1, target)
        }
    }

    pub fn write_line(&self, out: &mut impl Write) -> io::Result<()> {
        serde_json::to_writer(&mut *out, self)?;
        out.write_all(b"\n")
    }
}

impl DamageReport {
    pub fn begin(data_folder: &Path) -> io::Result<Self> {
        let folder = data_folder.join(FOLDER);
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(&folder)?;
        let list = private_file(&folder.join(UNFINISHED))?;
        list.set_len(0)?;
        Ok(Self {
            folder,
            list: BufWriter::new(list),
            messages: 0,
        })
    }

    pub fn add(&mut self, loss: &Loss) -> io::Result<()> {
        tracing::error!(
            receipt = loss.receipt,
            vhost = loss.vhost,
            exchange = loss.exchange,
            due = loss.due,
            id = loss.id,
            "a damaged message is set aside, and will not be released"
        );
        self.messages += loss.messages;
        loss.write_line(&mut self.list)
    }

    /// Makes the report durable. Only then may the damaged file be replaced.
    pub fn finish(mut self, reader: &RawReader<'_>) -> Result<(), Error> {
        let name = format!("{}-{}", clock::now_ms(), self.messages);
        let path = self.folder.join(name).with_extension("jsonl");
        let mut pages = private_file(&path.with_extension("pages"))?;
        let damaged = reader.damaged_pages();
        for (offset, length) in &damaged {
            pages.write_all(&reader.read(*offset, *length)?)?;
        }
        pages.sync_all()?;
        self.list.flush()?;
        self.list.get_ref().sync_all()?;
        fs::rename(self.folder.join(UNFINISHED), &path)?;
        for folder in self.folder.ancestors().take(2) {
            File::open(folder)?.sync_all()?;
        }
        REPAIRS.fetch_add(1, Relaxed);
        tracing::warn!(
            damaged_pages = damaged.len(),
            damaged_messages = self.messages,
            list = %path.display(),
            "the store is repaired: check its disk"
        );
        Ok(())
    }
}

/// Counts the lost messages in the reports that an operator has not removed yet.
pub fn damaged_messages(data_folder: &Path) -> u64 {
    let count = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok()?;
        let (_, count) = name.strip_suffix(".jsonl")?.split_once('-')?;
        count.parse::<u64>().ok()
    };
    let files = fs::read_dir(data_folder.join(FOLDER)).into_iter().flatten();
    files
        .flatten()
        .filter_map(count)
        .fold(0, u64::saturating_add)
}

pub fn log_correction(file: &str, offset: u64) {
    REPAIRS.fetch_add(1, Relaxed);
    tracing::warn!(offset, "corrected damage in {file}: check the disk");
}

/// Returns how often this process has corrected a bit or rebuilt the tables.
pub fn repairs() -> u64 {
    REPAIRS.load(Relaxed)
}
