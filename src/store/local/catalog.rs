//! What a damaged file says of itself: where its tables are, its header, targets and settings.

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::HashMap;
use itertools::Itertools;

use super::error::Error;
use super::format::{self, Header, TargetTotals};
use super::raw_reader::{Directory, RawReader};
use super::redb_layout::{Layout, PageRef};
use super::seed::Seed;
use super::tables::{self, HEADER_KEY, SEED_KEY};
use crate::message::Target;
use crate::store::SettingKind;

#[derive(Default)]
pub struct Catalog {
    /// `None` if the file has no sound directory.
    pub directory: Option<Directory>,
    pub header: Option<Header>,
    pub seed: Option<Seed>,
    pub totals: HashMap<u64, TargetTotals>,
    pub settings: BTreeMap<(SettingKind, Target), Bytes>,
    /// Whether all of the above was read whole, from one commit.
    pub is_exact: bool,
}

impl Catalog {
    /// Finds the newest catalog, or an older one that is whole. `is_continued` says whether the
    /// journals go on from a header.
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
        // Without the journal of the newest, an older one would lack those changes and not show it.
        let exact = match all.first() {
            Some((_, true)) => all.iter().position(|(it, goes_on)| it.is_exact && *goes_on),
            _ => None,
        };
        let chosen = all.into_iter().nth(exact.unwrap_or(0));
        Ok(chosen.map(|(it, _)| it).unwrap_or_default())
    }

    /// The generation of the commit that the file's own header names, if that can be read.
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

    /// Adds what it lacks from anywhere in the file. That may be out of date.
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
            let (mut pairs, mut is_whole) = walk(catalog.root(name))?;
            if let (false, Some(copy)) = (is_whole, catalog.root(&tables::copy_name(name))) {
                let more;
                (more, is_whole) = walk(Some(copy))?;
                pairs.extend(more);
            }
            catalog.is_exact &= is_whole;
            for pair in pairs {
                catalog.add_pair(Some(name), &pair.key, pair.value);
            }
        }
        catalog.is_exact &= catalog.header.is_some();
        Ok(catalog)
    }

    /// Without a `table`, it guesses one from the pair's form, and ignores pairs that fit none.
    fn add_pair(&mut self, table: Option<&str>, key: &[u8], value: Bytes) {
        let [in_meta, in_accounts, in_settings] =
            tables::DUPLICATED.map(|name| table.is_none_or(|table| table == name));
        if in_meta && key == HEADER_KEY {
            let headers = [self.header.take(), Header::decode(&value).ok()];
            self.header = headers.into_iter().flatten().max_by_key(|it| it.generation);
        } else if in_meta && key == SEED_KEY {
            self.seed = format::decode(&value).ok();
        } else if in_accounts
            && let (Ok(owner), Ok((account, []))) =
                (key.try_into(), postcard::take_from_bytes(&value))
        {
            self.totals.insert(u64::from_be_bytes(owner), account);
        } else if in_settings && let Ok((setting, [])) = postcard::take_from_bytes(key) {
            self.settings
                .insert(setting, Bytes::copy_from_slice(&value));
        }
    }
}
