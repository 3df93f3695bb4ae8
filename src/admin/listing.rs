//! Lists, shows and counts pending messages.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::caller::Admin;
use super::error::{Error, Result};
use super::filter::{Cursor, Filter};
use super::view::{Content, Detail, Listing, Summary};
use crate::message::{Envelope, Receipt};
use crate::store::{
    ListPage, ListQuery, Loaded, MessageKey, Position, Store, Stored, TargetFilter,
};

pub const PAGE_MAX: usize = 1000;
/// No index has routing keys, so a search by routing key reads this many messages and then returns
/// a cursor.
const SCAN_MAX: usize = 1000;
const PAGE_BYTES: usize = 4 << 20;
const FINDS_AT_ONCE: usize = 8;

impl Admin {
    /// Returns the matching messages from a position on. A page may be short, or even empty,
    /// without being the last.
    pub(super) async fn read_page(
        &self,
        filter: &Filter,
        from: Position,
        limit: usize,
    ) -> Result<ListPage> {
        let store = &self.context.store;
        let from = from.max(Position::at(filter.due_after.unwrap_or(0)));
        let mut page = match find_named(store, filter).await? {
            Some(mut messages) => {
                messages.sort_by_key(Stored::position);
                ListPage {
                    messages,
                    next: None,
                }
            }
            None => {
                let query = ListQuery {
                    targets: filter.selection.clone(),
                    from,
                    until_ms: filter
                        .due_before
                        .map_or(u64::MAX, |it| it.saturating_sub(1)),
                    max_messages: filter.routing_key.as_ref().map_or(limit, |_| SCAN_MAX),
                    max_bytes: PAGE_BYTES,
                };
                store.list(query).await?
            }
        };
        page.messages.retain(|stored| {
            let record = &stored.record;
            let key = filter
                .routing_key
                .as_ref()
                .map(|_| envelope(stored).routing_key);
            let (key, id) = (key.unwrap_or_default(), record.id.as_deref());
            stored.position() >= from
                && filter.selection.matches(&record.target)
                && filter.matches(&key, id, Some(stored.receipt), record.due_ms)
        });
        page.next = page.messages.get(limit).map(Stored::position).or(page.next);
        page.messages.truncate(limit);
        Ok(page)
    }

    pub async fn list(
        &self,
        filter: &Filter,
        from: Option<Cursor>,
        limit: usize,
    ) -> Result<Listing> {
        let (store, from) = (&self.context.store, from.unwrap_or_default().0);
        let ListPage { messages, next } = self.read_page(filter, from, limit.min(PAGE_MAX)).await?;
        let summary = |stored| Summary::new(stored, &envelope(stored), store.config());
        Ok(Listing {
            messages: messages.iter().map(summary).collect(),
            next: next.map(|position| Cursor(position).to_string()),
        })
    }

    pub async fn show(&self, receipt: Receipt) -> Result<Detail> {
        let store = &self.context.store;
        let Loaded { stored, body } = store.load(receipt).await?.ok_or_else(Error::not_pending)?;
        let envelope = envelope(&stored);
        Ok(Detail {
            summary: Summary::new(&stored, &envelope, store.config()),
            content: Content::new(&envelope.properties, &body),
        })
    }

    /// Counts the messages that are due before the first edge, and between each edge and the next.
    pub async fn count_by_due_time(
        &self,
        targets: TargetFilter,
        edges_ms: Vec<u64>,
    ) -> Result<Vec<u64>> {
        Ok(self.context.store.timeline(targets, edges_ms).await?)
    }
}

/// Finds the messages that the filter names by receipt or id. Returns `None` if it has neither.
async fn find_named(store: &Store, filter: &Filter) -> Result<Option<Vec<Stored>>> {
    Ok(match (filter.receipt, &filter.id) {
        (Some(receipt), _) => Some(Vec::from_iter(
            store.find(MessageKey::Receipt(receipt)).await?,
        )),
        (None, Some(id)) => {
            let targets = store.targets().await?.into_iter();
            let selected = targets.filter(|target| filter.selection.matches(target));
            let finds: Vec<_> = selected.collect();
            let finds = stream::iter(finds).map(|it| store.find_by_id(it, id.clone().into()));
            Some(finds.buffered(FINDS_AT_ONCE).try_concat().await?)
        }
        (None, None) => None,
    })
}

/// Returns an empty envelope if the stored one is unreadable, so that the message still shows and
/// can be purged.
pub fn envelope(stored: &Stored) -> Envelope {
    Envelope::decode(&stored.record.envelope).unwrap_or_default()
}
