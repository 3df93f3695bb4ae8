//! The redb file: everything up to the last checkpoint.

use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use itertools::Itertools;
use redb::{
    Database, ReadOnlyTable, ReadTransaction, ReadableDatabase, StorageBackend, TableDefinition,
    TableError, WriteTransaction,
};

use super::Fault;
use super::format::{self, Account, Header, Ledger, NAMES};
use super::layer::Layer;
use super::rows::{self, PIECES, ROWS, Rows};
use super::seal::{seal, unseal};
use super::wheel::{self, Entry, SlotKey, Slots};
use crate::encoding::encode;
use crate::message::Target;
use crate::store::Setting;

/// Keys are big-endian bytes, which do not depend on how a release of redb encodes numbers.
type Number = &'static [u8; 8];
type Blob = &'static [u8];

const META: TableDefinition<Blob, Blob> = TableDefinition::new("meta");
const WHEEL: TableDefinition<SlotKey, Slots> = TableDefinition::new("wheel");
const ACCOUNTS: TableDefinition<Number, Blob> = TableDefinition::new("accounts");
const SETTINGS: TableDefinition<Blob, Blob> = TableDefinition::new("settings");

const HEADER_KEY: &[u8] = b"header";
const CACHE_BYTES: usize = 12 << 20;

#[derive(Clone)]
pub struct Tables(Arc<Database>);

/// The tables as one checkpoint left them.
pub struct Snapshot {
    transaction: ReadTransaction,
    pub rows: Rows,
    wheel: ReadOnlyTable<SlotKey, Slots>,
    names_depth: u8,
    /// A snapshot may outlast a move to another file, and keeps its own open.
    _tables: Tables,
}

impl Tables {
    /// Opens the file. If it is new, `fresh_id` gives the store's id, or refuses to start one.
    pub fn open(
        file: impl StorageBackend,
        fresh_id: impl FnOnce() -> Result<u64, Fault>,
    ) -> Result<(Self, Header), Fault> {
        let tables = Self::on(file)?;
        let header = match tables.0.begin_read()?.open_table(META) {
            Err(TableError::TableDoesNotExist(_)) => None,
            meta => Some(read_header(&meta?)?),
        };
        if let Some(header) = header {
            return Ok((tables, header));
        }
        let header = Header {
            id: fresh_id()?,
            generation: 0,
            ledger: Ledger::default(),
        };
        tables.write(&Layer::default(), &header)?;
        Ok((tables, header))
    }

    /// redb marks a new file as its own last of all, and refuses one where it did not get that far.
    pub fn clear_if_half_made(file: &impl StorageBackend) -> Result<(), Fault> {
        let mut mark = [0; 8];
        if file.len()? >= mark.len() as u64 {
            file.read(0, &mut mark)?;
            if mark == [0; 8] {
                file.set_len(0)?;
            }
        }
        Ok(())
    }

    pub fn snapshot(&self) -> Result<Snapshot, Fault> {
        let transaction = self.0.begin_read()?;
        let wheel = transaction.open_table(WHEEL)?;
        Ok(Snapshot {
            rows: Rows::open(&transaction)?,
            names_depth: wheel::depth(&wheel, NAMES)?,
            wheel,
            transaction,
            _tables: self.clone(),
        })
    }

    /// A checkpoint: adds a layer in one durable commit.
    pub fn write(&self, layer: &Layer, header: &Header) -> Result<(), Fault> {
        let transaction = self.begin_write()?;
        rows::write(&transaction, layer)?;
        write_wheels(&mut transaction.open_table(WHEEL)?, layer)?;
        {
            let mut accounts = transaction.open_table(ACCOUNTS)?;
            for (owner, account) in layer.accounts.iter().sorted_by_key(|(owner, _)| **owner) {
                let key = owner.to_be_bytes();
                match account {
                    Some(account) => accounts.insert(&key, &*seal(&key, &encode(account)))?,
                    None => accounts.remove(&key)?,
                };
            }
            let mut settings = transaction.open_table(SETTINGS)?;
            for (key, value) in &layer.settings {
                let key = encode(key);
                match value {
                    Some(value) => settings.insert(&*key, &*seal(&key, value))?,
                    None => settings.remove(&*key)?,
                };
            }
            let mut meta = transaction.open_table(META)?;
            meta.insert(HEADER_KEY, &*seal(HEADER_KEY, &encode(header)))?;
        }
        Ok(transaction.commit()?)
    }

    /// Writes everything to an empty file, unless `go_on` says no to the bytes copied so far.
    pub fn copy(
        &self,
        file: impl StorageBackend,
        go_on: impl Fn(u64) -> bool,
    ) -> Result<Option<Self>, Fault> {
        let copy = Self::on(file)?;
        let (from, to) = (self.0.begin_read()?, copy.begin_write()?);
        let mut copied = 0;
        let mut go_on = |bytes: usize| {
            copied += bytes as u64;
            go_on(copied)
        };
        let whole = copy_table(META, &from, &to, &mut go_on)?
            && copy_table(SETTINGS, &from, &to, &mut go_on)?
            && copy_table(ACCOUNTS, &from, &to, &mut go_on)?
            && copy_table(WHEEL, &from, &to, &mut go_on)?
            && copy_table(PIECES, &from, &to, &mut go_on)?
            && copy_table(ROWS, &from, &to, &mut go_on)?;
        if whole {
            to.commit()?;
        }
        Ok(whole.then_some(copy))
    }

    fn on(file: impl StorageBackend) -> Result<Self, Fault> {
        let mut builder = Database::builder();
        builder.set_cache_size(CACHE_BYTES);
        Ok(Self(builder.create_with_backend(file)?.into()))
    }

    fn begin_write(&self) -> Result<WriteTransaction, Fault> {
        let mut transaction = self.0.begin_write()?;
        // Without this, opening after a crash reads the whole file.
        transaction.set_quick_repair(true);
        Ok(transaction)
    }
}

impl Snapshot {
    pub fn scan(
        &self,
        owner: u64,
        from: Entry,
        to: Entry,
    ) -> Result<impl Iterator<Item = Result<Entry, Fault>> + use<>, Fault> {
        let depth = match owner {
            NAMES => self.names_depth,
            _ => wheel::depth(&self.wheel, owner)?,
        };
        Ok(wheel::scan(&self.wheel, owner, depth, from, to)?.map(|entry| Ok(entry?)))
    }

    pub fn accounts(&self) -> Result<Vec<(u64, Account)>, Fault> {
        let accounts = self.transaction.open_table(ACCOUNTS)?;
        let accounts = accounts.range_owned(..)?.map(|pair| {
            let (owner, account) = pair?;
            Ok((
                u64::from_be_bytes(*owner.value()),
                format::decode(unseal(owner.value(), account.value())?)?,
            ))
        });
        accounts.collect()
    }

    pub fn settings(&self) -> Result<Vec<(Setting, Target, Bytes)>, Fault> {
        let settings = self.transaction.open_table(SETTINGS)?;
        let settings = settings.range_owned(..)?.map(|pair| {
            let (key, value) = pair?;
            let value = Bytes::copy_from_slice(unseal(key.value(), value.value())?);
            let (setting, target) = format::decode(key.value())?;
            Ok((setting, target, value))
        });
        settings.collect()
    }
}

fn read_header(meta: &ReadOnlyTable<Blob, Blob>) -> Result<Header, Fault> {
    let header = meta.get_owned(HEADER_KEY)?;
    let header = header.ok_or(Fault::Damaged("its header is missing"))?;
    format::decode(unseal(HEADER_KEY, header.value())?)
}

fn copy_table<K: redb::Key>(
    definition: TableDefinition<K, Blob>,
    from: &ReadTransaction,
    to: &WriteTransaction,
    go_on: &mut impl FnMut(usize) -> bool,
) -> Result<bool, Fault> {
    let mut table = to.open_table(definition)?;
    let mut end = table.upper_bound_mut(Bound::<K::SelfType<'_>>::Unbounded)?;
    for pair in from.open_table(definition)?.range_owned(..)? {
        let (key, value) = pair?;
        if !go_on(value.value().len()) {
            return Ok(false);
        }
        end.insert_before(key.value(), value.value())?;
    }
    end.close()?;
    Ok(true)
}

fn write_wheels(table: &mut redb::Table<'_, SlotKey, Slots>, layer: &Layer) -> Result<(), Fault> {
    let removed = layer.removed.values().flat_map(|place| place.entries());
    let added = layer.entries.iter().copied();
    let changes = added.merge_join_by(removed.sorted_unstable(), |one, other| one < other);
    for (owner, changes) in &changes.chunk_by(|change| change.into_inner().0) {
        let (added, removed): (Vec<_>, Vec<_>) =
            changes.partition_map(|change| change.map(|(_, entry)| entry));
        wheel::update(table, owner, &added, &removed)?;
    }
    Ok(())
}
