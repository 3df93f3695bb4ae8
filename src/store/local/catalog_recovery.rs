//! Reads the catalog of a damaged redb file: the roots of its tables, and the store's header, seed,
//! targets and settings.

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::HashMap;
use itertools::Itertools;

use super::error::Error;
use super::format::{self, Header, TargetTotals};
use super::hash_seed::Seed;
use super::raw_reader::{Directory, RawReader};
use super::redb_layout::{Layout, PageRef};
use super::tables::{self, HEADER_KEY, SEED_KEY};
use crate::message::Target;
use crate::store::SettingKind;

#[derive(Default)]
pub struct Catalog {
    /// The directory is `None` if the file has no intact one.
    pub directory: Option<Directory>,
    pub header: Option<Header>,
    pub seed: Option<Seed>,
    pub totals: HashMap<u64, TargetTotals>,
    pub settings: BTreeMap<(SettingKind, Target), Bytes>,
    /// This is true if the other fields were all read completely, and from one commit.
    pub is_exact: bool,
}

impl Catalog {
    /// Finds the newest catalog, or an older one that is intact. `is_continued` returns true if the
    /// journals hold the generation that follows a header.
    pub fn find(
        reader: &RawReader<'_>,
        mut is_continued: impl FnMut(&Header, Option<Seed>) -> Result<bool, Error>,
    ) -> Result<Self, Error> {
        let mut read = |directory| {
            let catalog = Self::read(reader, directory)?;
            let is_continued = match &catalog.header {
                Some(header) => is_continued(header, catalog.seed)?,
                None => false,
            };
            Ok::<_, Error>((catalog, is_continued))
        };
        let mut all = match reader.directory()?.map(&mut read).transpose()? {
            Some((current, true)) if current.is_exact => return Ok(current),
            current => Vec::from_iter(current),
        };
        for directory in reader.search_directories()? {
            all.push(read(directory)?);
        }
        all.sort_by_key(|(it, _)| std::cmp::Reverse(it.header.as_ref().map(|it| it.generation)));
        // An older catalog is usable only if the newest one's journal exists. Otherwise it would
        // lack the latest changes, and nothing would show that.
        let exact = match all.first() {
            Some((_, true)) => all
                .iter()
                .position(|(it, is_continued)| it.is_exact && *is_continued),
            _ => None,
        };
        let chosen = all.into_iter().nth(exact.unwrap_or(0));
        Ok(chosen.map(|(it, _)| it).unwrap_or_default())
    }

    /// Returns the generation of the commit that redb's file header points to, if that commit can
    /// be read.
    pub fn committed_generation(reader: &RawReader<'_>) -> Result<Option<u64>, Error> {
        let Some(directory) = reader.directory()? else {
            return Ok(None);
        };
        Ok(Self::read(reader, directory)?
            .header
            .map(|it| it.generation))
    }

    pub fn root(&self, table: &str) -> Option<PageRef> {
        self.directory.as_ref()?.get(table.as_bytes()).copied()
    }

    /// Adds what the catalog lacks from any page in the file, including unused pages. What is added
    /// may be out of date.
    pub fn add_from_unused_pages(&mut self, reader: &RawReader<'_>) -> Result<(), Error> {
        let (mut found, lacks_header) = (Self::default(), self.header.is_none());
        for layout in [None, Some(8)].map(Layout::keyed) {
            reader.search(layout, |pair| {
                if pair.is_sound {
                    found.add_pair(None, &pair.key, pair.value);
                }
            })?;
        }
        if lacks_header {
            self.header = found.header;
        }
        self.seed = self.seed.or(found.seed);
        found.totals.extend(self.totals.drain());
        found.settings.append(&mut self.settings);
        (self.totals, self.settings) = (found.totals, found.settings);
        Ok(())
    }

    fn read(reader: &RawReader<'_>, directory: Directory) -> Result<Self, Error> {
        let mut catalog = Self {
            directory: Some(directory),
            is_exact: true,
            ..Self::default()
        };
        for name in tables::DUPLICATED {
            let walk = |root| reader.track_gaps(|| reader.walk(root).try_collect::<_, Vec<_>, _>());
            let (mut pairs, mut is_complete) = walk(catalog.root(name))?;
            if let (false, Some(copy)) = (is_complete, catalog.root(&tables::copy_name(name))) {
                let more;
                (more, is_complete) = walk(Some(copy))?;
                pairs.extend(more);
            }
            catalog.is_exact &= is_complete;
            for pair in pairs {
                catalog.add_pair(Some(name), &pair.key, pair.value);
            }
        }
        catalog.is_exact &= catalog.header.is_some();
        Ok(catalog)
    }

    /// Adds a key and its value to the catalog. If no `table` is given, this guesses the table from
    /// their form, and ignores a pair that fits no table.
    fn add_pair(&mut self, table: Option<&str>, key: &[u8], value: Bytes) {
        let [in_meta, in_accounts, in_settings] =
            tables::DUPLICATED.map(|name| table.is_none_or(|table| table == name));
        if in_meta && key == HEADER_KEY {
            let headers = [self.header.take(), Header::decode(&value).ok()];
            self.header = headers.into_iter().flatten().max_by_key(|it| it.generation);
        } else if in_meta && key == SEED_KEY {
            self.seed = format::decode(&value).ok();
        } else if in_accounts
            && let (Ok(target_id), Ok((totals, []))) =
                (key.try_into(), postcard::take_from_bytes(&value))
        {
            self.totals.insert(u64::from_be_bytes(target_id), totals);
        } else if in_settings && let Ok((setting, [])) = postcard::take_from_bytes(key) {
            self.settings
                .insert(setting, Bytes::copy_from_slice(&value));
        }
    }
}
