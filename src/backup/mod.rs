//! Exports and imports a store's content as JSON Lines, for backups and for moving between stores.

mod import;
pub mod line;
mod vhost_check;

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, Stream};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;

pub use import::{Import, ImportError, Imported};

use crate::store::{DefaultDelay, Front, Mark, Store, StoreError, StoredPolicy};
use line::Line;

/// An export ends if its reader stalls for this long, because the store cannot reuse the space of
/// released messages while an export lasts.
const READER_TIMEOUT: Duration = Duration::from_secs(300);

/// Returns an export: the settings of exchanges and the policies, and then every message that was pending at one instant,
/// in order of acceptance.
pub fn export(store: &Store) -> impl Stream<Item = Result<Bytes, StoreError>> + use<> {
    let mut head = Vec::new();
    Line::Version(line::VERSION).put(&mut head);
    for (target, mark) in store.config().settings::<Mark>() {
        Line::mark(&target, &mark.routing_type).put(&mut head);
    }
    for target in store.config().keys::<Front>() {
        Line::front(&target).put(&mut head);
    }
    for (target, default) in store.config().settings::<DefaultDelay>() {
        Line::default_delay(&target, default).put(&mut head);
    }
    let policies = store.config().settings::<StoredPolicy>().into_iter();
    for line in policies.filter_map(|(name, it)| Line::policy(name, &it)) {
        line.put(&mut head);
    }
    let messages = store.export().and_then(|batch| async {
        let encode = move || {
            let mut text = Vec::new();
            for stored in &batch {
                line::put_message(stored, &mut text);
            }
            Bytes::from(text)
        };
        let encoded = tokio::task::spawn_blocking(encode).await;
        encoded.map_err(|error| StoreError(error.to_string()))
    });
    // Damaged messages are counted last, because the export itself may be the first to find them.
    let store = store.clone();
    let tail = stream::once(async move {
        let mut text = Vec::new();
        Line::put_damaged(store.disk_usage().await?.damaged_messages, &mut text);
        Ok(text.into())
    });
    with_reader_timeout(
        stream::iter([Ok(head.into())]).chain(messages).chain(tail),
        READER_TIMEOUT,
    )
}

/// Returns a stream that drops `source` if the reader stalls. A reader that goes on after that gets
/// an error.
fn with_reader_timeout(
    source: impl Stream<Item = Result<Bytes, StoreError>> + Send + 'static,
    timeout: Duration,
) -> impl Stream<Item = Result<Bytes, StoreError>> {
    let (sender, mut chunks) = mpsc::channel(1);
    let mut source = source.boxed();
    tokio::spawn(async move {
        let error = loop {
            match source.next().await {
                None => return,
                Some(Err(error)) => break error,
                Some(chunk) => {
                    if sender.send_timeout(chunk, timeout).await.is_err() {
                        break StoreError("its reader stalled or left".into());
                    }
                }
            }
        };
        drop(source);
        tracing::warn!("an export broke off: {error}");
        let _ = sender.send(Err(error)).await;
    });
    stream::poll_fn(move |context| chunks.poll_recv(context))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stalled_reader_frees_the_store_and_does_not_take_the_export_for_whole() {
        let (held, freed) = tokio::sync::oneshot::channel::<()>();
        let endless = stream::repeat_with(move || {
            let _ = &held;
            Ok(Bytes::new())
        });
        let export = with_reader_timeout(endless, Duration::from_millis(1));
        assert!(freed.await.is_err());
        assert!(export.try_collect::<Vec<_>>().await.is_err());
    }
}
