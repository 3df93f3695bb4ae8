//! This file reads all that can be read of a data folder for `xdelay salvage`, without changing it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use redb::{BackendError, StorageBackend};

use super::catalog_recovery::Catalog;
use super::damage_report::{Loss, LostMessage};
use super::error::Error;
use super::files::{FORMAT, JOURNAL_END, JOURNALS, TABLES};
use super::folder;
use super::journal::Journal;
use super::journal_recovery::JournalScan;
use super::raw_reader::RawReader;
use super::redb_layout::PAGE_BYTES;
use super::row::Row;
use super::row_recovery::{Recovered, RowRecovery};
use crate::message::Receipt;
use crate::store::{EncodedSetting, Loaded};

const JOURNAL_GAP: &str = "a part of the journal is missing, with the messages that it added. \
    Any other message may have been delivered, cancelled or moved there, so all are marked in doubt";
const CATALOG_GAP: &str = "the list of tables, targets or settings is damaged, and older copies \
    were used. Messages and settings may be missing or out of date, so all messages are marked in doubt";
const UNACCOUNTED: &str = "these messages were lost along with their index. Copies of this \
    target's messages were taken from unused pages, and marked in doubt: they may have left already";
const UNFINISHED: &str = "the last commit never finished, so nobody was told that it had";
const OTHER_FORMAT: &str = "the format file names no format that this version knows";

/// A salvage yields its settings first, and then its messages in order of acceptance.
pub enum Salvaged {
    Setting(EncodedSetting),
    Message(Loaded),
    Loss(Loss),
}

/// A damaged file may be missing altogether, and its unreadable blocks read as zeros.
#[derive(Debug)]
struct DamagedFile(Option<File>);

pub fn salvage(
    path: &Path,
    mut visit: impl FnMut(Salvaged) -> io::Result<()>,
) -> Result<(), Error> {
    let open = |name| match File::open(path.join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(DamagedFile(None)),
        file => file.map(|file| DamagedFile(Some(file))),
    };
    let (lock, tables) = (open(FORMAT)?, open(TABLES)?);
    let journals = [open(JOURNALS[0])?, open(JOURNALS[1])?];
    if tables.0.is_none() && journals.iter().all(|it| it.0.is_none()) {
        return Err(io::Error::new(ErrorKind::NotFound, "it holds no store").into());
    }
    if let Some(lock) = &lock.0 {
        lock.try_lock_shared()?;
    }
    let mut journal = Journal::new(journals.map(|it| Box::new(it) as _), open(JOURNAL_END)?.0);
    let reader = RawReader::new(&tables)?;
    let mut catalog = Catalog::find(&reader, |header, seed| journal.continues(header, seed))?;
    if !catalog.is_exact {
        catalog.add_from_unused_pages(&reader)?;
    }
    let scan = JournalScan::read(&mut journal, &catalog)?;
    let recovery = RowRecovery::new(&reader, &catalog)?;

    let origin = catalog.header.as_ref().map(|header| header.id);
    let target_of = |target_id| {
        let stored = catalog.totals.get(&target_id).map(|it| &it.target);
        stored.or(scan.targets.get(&target_id))
    };
    let stored = catalog
        .settings
        .clone()
        .into_iter()
        .map(|(key, value)| (key, Some(value)));
    let settings = std::collections::BTreeMap::from_iter(stored.chain(scan.settings.clone()));
    for ((kind, target), value) in settings.into_iter().filter(|(_, it)| it.is_some()) {
        visit(Salvaged::Setting(EncodedSetting {
            kind,
            target,
            value,
        }))?;
    }
    let is_known = lock
        .0
        .is_some_and(|it| matches!(folder::read_format(&it), Ok(Some(_))));
    let notes = [
        (!is_known, OTHER_FORMAT),
        (!scan.is_complete, JOURNAL_GAP),
        (!catalog.is_exact, CATALOG_GAP),
        (scan.is_complete && scan.unfinished_bytes > 0, UNFINISHED),
    ];
    for (_, cause) in notes.into_iter().filter(|(applies, _)| *applies) {
        visit(Salvaged::Loss(Loss::new(cause, 0, None)))?;
    }

    let lost = |lost: &LostMessage| Loss::of(lost, target_of(lost.location.target_id), origin);
    let message = |row: Row, body: Bytes, is_uncertain: bool| {
        let Some(target) = target_of(row.target_id) else {
            let apart = row.body.key().map_or(&[][..], |_| &body);
            return Salvaged::Loss(Loss {
                cause: "the name of the message's target is lost",
                ..lost(&LostMessage::with_row(row, apart))
            });
        };
        let mut stored = row.to_stored(origin.unwrap_or(0), target);
        let is_certain = scan.is_complete && catalog.is_exact && !is_uncertain;
        stored.in_doubt |= !is_certain || scan.is_in_doubt(stored.position());
        Salvaged::Message(Loaded { stored, body })
    };
    let is_in_journal = |it| scan.removed.contains(it) || scan.added.contains_key(&it);
    recovery.for_each(|recovered| match recovered {
        _ if is_in_journal(recovered.sequence()) => Ok(()),
        Recovered::Pending(row, body) => {
            let is_superseded = recovery.is_superseded(&row);
            Ok(visit(message(row, body, is_superseded))?)
        }
        Recovered::Uncertain(row, body) => Ok(visit(message(row, body, true))?),
        Recovered::Lost(message) => Ok(visit(Salvaged::Loss(lost(&message)))?),
    })?;
    for row in scan.added.values() {
        let body = match scan.body_of(row) {
            Some(body) => Ok(body),
            None => recovery.body_of(row)?,
        };
        visit(match body {
            Ok(body) => message(row.clone(), body, false),
            Err(message) => Salvaged::Loss(lost(&message)),
        })?;
    }
    for (target_id, count) in &recovery.unaccounted {
        visit(Salvaged::Loss(Loss::new(
            UNACCOUNTED,
            *count,
            target_of(*target_id),
        )))?;
    }
    for &number in scan.skipped.iter().filter(|it| !is_in_journal(**it)) {
        visit(Salvaged::Loss(Loss {
            receipt: origin.map(|origin| Receipt { origin, number }.to_string()),
            ..Loss::new(
                "the message was in the missing part of the journal",
                1,
                None,
            )
        }))?;
    }
    Ok(())
}

impl StorageBackend for DamagedFile {
    fn len(&self) -> Result<u64, BackendError> {
        self.0
            .as_ref()
            .map_or(Ok(0), |file| Ok(file.metadata()?.len()))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let read = |at, out: &mut [u8]| self.0.iter().any(|it| it.read_exact_at(out, at).is_ok());
        if !read(offset, out) {
            for (at, block) in (offset..)
                .step_by(PAGE_BYTES)
                .zip(out.chunks_mut(PAGE_BYTES))
            {
                if !read(at, block) {
                    block.fill(0);
                }
            }
        }
        Ok(())
    }

    fn set_len(&self, _: u64) -> Result<(), BackendError> {
        Err(BackendError::Unsupported)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Err(BackendError::Unsupported)
    }

    fn write(&self, _: u64, _: &[u8]) -> Result<(), BackendError> {
        Err(BackendError::Unsupported)
    }
}
