//! This file opens, writes and copies the tables in redb, which hold everything up to the last
//! checkpoint.

use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use itertools::Itertools;
use redb::{
    Database, ReadOnlyTable, ReadTransaction, ReadableDatabase, ReadableTable,
    ReadableTableMetadata, StorageBackend, TableDefinition, TableError, TableHandle,
    WriteTransaction,
};

use super::blobs::BlobReader;
use super::body::BODIES;
use super::checked_file::CheckedFile;
use super::checksum::{verify, with_checksum};
use super::deferred_writes::DeferredWrites;
use super::error::Error;
use super::format::{self, Header, RestartState, TargetTotals};
use super::hash_index_rebuild;
use super::hash_seed::Seed;
use super::memtable::Memtable;
use super::row::ROWS;
use super::wheel;
use super::wheel_entry::{Entry, HASH_INDEX};
use super::wheel_slot::{Run, RunKey, Runs};
use crate::message::Target;
use crate::store::{Position, SettingKind};
use crate::stored_encoding::encode;

/// Keys are big-endian bytes, which do not depend on how a release of redb encodes numbers.
type Number = &'static [u8; 8];
type RawBytes = &'static [u8];

const META: TableDefinition<RawBytes, RawBytes> = TableDefinition::new("meta");
pub const WHEEL: TableDefinition<RunKey, Run> = TableDefinition::new("runs");
const TOTALS: TableDefinition<Number, RawBytes> = TableDefinition::new("accounts");
const SETTINGS: TableDefinition<RawBytes, RawBytes> = TableDefinition::new("settings");

/// Every message depends on these small tables, so each has a duplicate in pages of its own.
pub const DUPLICATED: [&str; 3] = ["meta", "accounts", "settings"];

pub const HEADER_KEY: &[u8] = b"header";
pub const SEED_KEY: &[u8] = b"seed";
/// Unit tests have no cache, so that they can intercept any read.
const CACHE_BYTES: usize = if cfg!(test) { 0 } else { 12 << 20 };
/// A copy of the tables is synced in steps of this size, because one large sync would hold up the
/// journal's.
const COPY_SYNC_BYTES: u64 = 8 << 20;
/// A wheel removes this many entries at once, because each of its levels copies the list.
const REMOVALS_AT_ONCE: usize = 32 << 10;

#[derive(Clone)]
pub struct Tables {
    database: Arc<Database>,
    /// This is the generation of the last header that was written or read.
    generation: Arc<AtomicU64>,
}

/// A snapshot sees the tables as one checkpoint left them.
pub struct Snapshot {
    transaction: ReadTransaction,
    pub rows: BlobReader,
    pub bodies: BlobReader,
    wheel: ReadOnlyTable<RunKey, Run>,
    hash_index_depth: u8,
    /// A snapshot may outlast a move to another file, so it keeps its own file open.
    _tables: Tables,
}

/// A range holds all the entries that a snapshot has for one target, from one position to another.
pub struct EntryRange {
    pub from: Position,
    pub to: Entry,
    pub entries: Vec<Entry>,
}

impl Tables {
    /// Opens the file. If the file is new, `fresh` returns the store's id and seed, or refuses to
    /// create a store. Tables of format 2 have no seed.
    pub fn open(
        file: impl StorageBackend,
        fresh: impl FnOnce() -> Result<(u64, Seed), Error>,
    ) -> Result<(Self, Header, Option<Seed>), Error> {
        let tables = Self::on(file)?;
        let found = match tables.database.begin_read()?.open_table(META) {
            Err(TableError::TableDoesNotExist(_)) => None,
            meta => Some(read_meta(&meta?)?),
        };
        if let Some((header, seed)) = found {
            tables.generation.store(header.generation, Relaxed);
            if seed.is_none() {
                // An empty write creates the tables of bodies, which format 2 lacks.
                tables.add(&Memtable::default())?;
            }
            return Ok((tables, header, seed));
        }
        let (id, seed) = fresh()?;
        let header = Header {
            id,
            generation: 0,
            restart: RestartState::default(),
            lease_list: Vec::new(),
        };
        tables.write_seed(seed, &header)?;
        Ok((tables, header, Some(seed)))
    }

    /// Empties a file whose creation was interrupted. redb writes its magic number last of all, and
    /// refuses a file that lacks it.
    pub fn clear_if_half_made(file: &impl StorageBackend) -> Result<(), Error> {
        let mut magic = [0; 8];
        if file.len()? >= magic.len() as u64 {
            file.read(0, &mut magic)?;
            if magic == [0; 8] {
                file.set_len(0)?;
            }
        }
        Ok(())
    }

    pub fn snapshot(&self) -> Result<Snapshot, Error> {
        let transaction = self.database.begin_read()?;
        let wheel = transaction.open_table(WHEEL)?;
        Ok(Snapshot {
            rows: ROWS.open(&transaction)?,
            bodies: BODIES.open(&transaction)?,
            hash_index_depth: wheel::depth(&wheel, HASH_INDEX)?,
            wheel,
            transaction,
            _tables: self.clone(),
        })
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    /// Makes a checkpoint, which adds a memtable in one durable commit.
    pub fn write(&self, memtable: &Memtable, header: &Header) -> Result<(), Error> {
        debug_assert_eq!(
            header.generation,
            self.generation() + 1,
            "a checkpoint skips or repeats a journal"
        );
        let transaction = self.begin_write()?;
        write_memtable(&transaction, memtable)?;
        self.commit(transaction, header, None)
    }

    /// Gives the tables a seed, and a hash index that follows the seed, in one durable commit.
    pub fn write_seed(&self, seed: Seed, header: &Header) -> Result<(), Error> {
        let transaction = self.begin_write()?;
        if header.generation > 0 {
            let rows = ROWS.open(&self.database.begin_read()?)?;
            hash_index_rebuild::rebuild_hash_index(
                &mut transaction.open_table(WHEEL)?,
                &rows,
                seed,
            )?;
        }
        // The duplicates may be left from an interrupted upgrade, and version 0.2 may have changed
        // the originals since.
        for name in DUPLICATED {
            transaction
                .delete_table(TableDefinition::<RawBytes, RawBytes>::new(&copy_name(name)))?;
        }
        write_memtable(&transaction, &Memtable::default())?;
        self.commit(transaction, header, Some(seed))
    }

    /// Adds a memtable without writing a header. Tables that are being rebuilt have no header until
    /// [`Self::finish`], so that no later repair takes a part of them for the whole.
    pub fn add(&self, memtable: &Memtable) -> Result<(), Error> {
        let transaction = self.begin_write()?;
        write_memtable(&transaction, memtable)?;
        Ok(transaction.commit()?)
    }

    /// Writes the header of rebuilt tables. It commits twice, which leaves a later repair a second
    /// list of the tables to fall back on.
    pub fn finish(&self, header: &Header, seed: Option<Seed>) -> Result<(), Error> {
        (0..2).try_for_each(|_| self.commit(self.begin_write()?, header, seed))
    }

    fn commit(
        &self,
        transaction: WriteTransaction,
        header: &Header,
        seed: Option<Seed>,
    ) -> Result<(), Error> {
        let seed = seed.map(|seed| (SEED_KEY, encode(&seed)));
        let pairs = [(HEADER_KEY, encode(header))].into_iter().chain(seed);
        let pairs = pairs.map(|(key, value)| (key.into(), Some(value)));
        write_duplicated(&transaction, META, pairs)?;
        transaction.commit()?;
        self.generation.store(header.generation, Relaxed);
        Ok(())
    }

    /// Copies the tables to an empty file. Returns `None` if `go_on` returns false for the bytes
    /// copied so far.
    pub fn copy(
        &self,
        file: impl StorageBackend,
        go_on: impl Fn(u64) -> bool,
    ) -> Result<Option<Self>, Error> {
        let file = DeferredWrites::new(file);
        file.apply()?;
        let copy = Self::on(file.clone())?;
        let (from, to) = (self.database.begin_read()?, copy.begin_write()?);
        let mut copied = 0;
        let mut go_on = |bytes: usize| {
            if (copied + bytes as u64) / COPY_SYNC_BYTES > copied / COPY_SYNC_BYTES {
                file.sync_data()?;
            }
            copied += bytes as u64;
            Ok(go_on(copied))
        };
        let whole = copy_table(META, &from, &to, &mut go_on)?
            && copy_table(SETTINGS, &from, &to, &mut go_on)?
            && copy_table(TOTALS, &from, &to, &mut go_on)?
            && copy_table(WHEEL, &from, &to, &mut go_on)?
            && copy_table(BODIES.pieces, &from, &to, &mut go_on)?
            && copy_table(BODIES.rests, &from, &to, &mut go_on)?
            && copy_table(ROWS.pieces, &from, &to, &mut go_on)?
            && copy_table(ROWS.rests, &from, &to, &mut go_on)?;
        if whole {
            write_memtable(&to, &Memtable::default())?;
            write_duplicated(&to, META, [])?;
            copy.generation.store(self.generation(), Relaxed);
            to.commit()?;
        }
        Ok(whole.then_some(copy))
    }

    pub fn on(file: impl StorageBackend) -> Result<Self, Error> {
        let mut builder = Database::builder();
        builder.set_cache_size(CACHE_BYTES);
        Ok(Self {
            database: builder.create_with_backend(CheckedFile::new(file))?.into(),
            generation: Arc::default(),
        })
    }

    fn begin_write(&self) -> Result<WriteTransaction, Error> {
        let mut transaction = self.database.begin_write()?;
        // Without this, opening after a crash reads the whole file.
        transaction.set_quick_repair(true);
        Ok(transaction)
    }
}

impl Snapshot {
    pub fn scan(
        &self,
        target_id: u64,
        from: Entry,
        to: Entry,
    ) -> Result<impl Iterator<Item = Result<Entry, Error>> + use<>, Error> {
        let depth = match target_id {
            HASH_INDEX => self.hash_index_depth,
            _ => wheel::depth(&self.wheel, target_id)?,
        };
        Ok(wheel::scan(&self.wheel, target_id, depth, from, to)?.map(|entry| Ok(entry?)))
    }

    /// Reads a target's entries up to and including the time `until`. It stops early once `enough`
    /// accepts the number of entries and the last of them.
    pub fn read_range(
        &self,
        target_id: u64,
        from: Position,
        until: u64,
        enough: impl Fn(usize, Entry) -> bool,
    ) -> Result<EntryRange, Error> {
        let (mut entries, mut to) = (Vec::new(), Entry::after(until));
        for entry in self.scan(target_id, Entry::before(from).min(to), to)? {
            let entry = entry?;
            entries.push(entry);
            if enough(entries.len(), entry) {
                to = entry;
                break;
            }
        }
        Ok(EntryRange { from, to, entries })
    }

    pub fn totals(&self) -> Result<Vec<(u64, TargetTotals)>, Error> {
        let totals = self.transaction.open_table(TOTALS)?;
        let totals = totals.range_owned(..)?.map(|pair| {
            let (target_id, totals) = pair?;
            Ok((
                u64::from_be_bytes(*target_id.value()),
                format::decode(verify(target_id.value(), totals.value())?)?,
            ))
        });
        totals.collect()
    }

    /// Returns true unless the tables hold more rows or bodies than messages, or entries without
    /// any.
    pub fn has_no_leak(&self) -> Result<bool, Error> {
        let messages: u64 = self.totals()?.iter().map(|(_, it)| it.messages).sum();
        Ok(self.rows.count()?.max(self.bodies.count()?) <= messages
            && (messages > 0 || self.wheel.is_empty()?))
    }

    pub fn settings(&self) -> Result<Vec<(SettingKind, Target, Bytes)>, Error> {
        let settings = self.transaction.open_table(SETTINGS)?;
        let settings = settings.range_owned(..)?.map(|pair| {
            let (key, value) = pair?;
            let value = Bytes::copy_from_slice(verify(key.value(), value.value())?);
            let (setting, target) = format::decode(key.value())?;
            Ok((setting, target, value))
        });
        settings.collect()
    }
}

impl EntryRange {
    pub fn entries_from(&self, from: Position) -> &[Entry] {
        &self.entries[self.entries.partition_point(|it| it.position() < from)..]
    }

    /// Returns the position to read on from, if the range was cut short.
    pub fn rest(&self) -> Option<Position> {
        (self.entries.last() == Some(&self.to)).then(|| self.to.position().next())
    }
}

fn read_meta(meta: &ReadOnlyTable<RawBytes, RawBytes>) -> Result<(Header, Option<Seed>), Error> {
    let header = meta.get_owned(HEADER_KEY)?;
    let header = header.ok_or(Error::Damaged("its header is missing"))?;
    let header = Header::decode(verify(HEADER_KEY, header.value())?)?;
    let seed = meta.get_owned(SEED_KEY)?;
    let seed = seed.map(|seed| format::decode(verify(SEED_KEY, seed.value())?));
    Ok((header, seed.transpose()?))
}

fn copy_table<K: redb::Key>(
    definition: TableDefinition<K, RawBytes>,
    from: &ReadTransaction,
    to: &WriteTransaction,
    go_on: &mut impl FnMut(usize) -> Result<bool, Error>,
) -> Result<bool, Error> {
    let mut table = to.open_table(definition)?;
    let mut end = table.upper_bound_mut(Bound::<K::SelfType<'_>>::Unbounded)?;
    for pair in from.open_table(definition)?.range_owned(..)? {
        let (key, value) = pair?;
        if !go_on(value.value().len())? {
            return Ok(false);
        }
        end.insert_before(key.value(), value.value())?;
    }
    end.close()?;
    Ok(true)
}

pub fn copy_name(table: &str) -> String {
    format!("{table} copy")
}

fn write_memtable(transaction: &WriteTransaction, memtable: &Memtable) -> Result<(), Error> {
    ROWS.remove(transaction, &memtable.tombstones.rows)?;
    BODIES.remove(transaction, &memtable.tombstones.bodies)?;
    ROWS.add(transaction, &memtable.rows)?;
    BODIES.add(transaction, &memtable.bodies)?;
    write_wheels(&mut transaction.open_table(WHEEL)?, memtable)?;
    let totals = memtable
        .totals
        .iter()
        .sorted_by_key(|(target_id, _)| **target_id);
    let totals =
        totals.map(|(target_id, it)| (target_id.to_be_bytes().into(), it.as_ref().map(encode)));
    write_duplicated(transaction, TOTALS, totals)?;
    let settings = memtable.settings.iter();
    let settings = settings.map(|(key, value)| (encode(key), value.as_deref().map(Vec::from)));
    write_duplicated(transaction, SETTINGS, settings)
}

/// Sets or removes values in a table and in its duplicate. A new duplicate first gets all the other
/// values.
fn write_duplicated<K: redb::Key>(
    transaction: &WriteTransaction,
    definition: TableDefinition<K, RawBytes>,
    changes: impl IntoIterator<Item = (Vec<u8>, Option<Vec<u8>>)>,
) -> Result<(), Error> {
    let name = copy_name(definition.name());
    let mut table = transaction.open_table(definition)?;
    let mut copy = transaction.open_table(TableDefinition::<K, RawBytes>::new(&name))?;
    if copy.is_empty()? {
        for pair in table.iter()? {
            let (key, value) = pair?;
            copy.insert(key.value(), value.value())?;
        }
    }
    for (key, value) in changes {
        for table in [&mut table, &mut copy] {
            match &value {
                Some(value) => table.insert(K::from_bytes(&key), &*with_checksum(&key, value))?,
                None => table.remove(K::from_bytes(&key))?,
            };
        }
    }
    Ok(())
}

fn write_wheels(table: &mut Runs<'_>, memtable: &Memtable) -> Result<(), Error> {
    let bare = |(_, entry): &(u64, Entry)| *entry;
    let removed = memtable.tombstones.sorted_entries();
    let by_target = removed.chunk_by(|one, next| one.0 == next.0);
    for part in by_target.flat_map(|entries| entries.chunks(REMOVALS_AT_ONCE)) {
        wheel::remove(table, part[0].0, part.iter().map(bare).collect())?;
    }
    for (target_id, added) in &memtable
        .entries
        .iter()
        .chunk_by(|(target_id, _)| *target_id)
    {
        wheel::add(table, target_id, added.map(bare).collect())?;
    }
    Ok(())
}
