//! Exports the store as JSON Lines, and imports such an export.

use bytes::Bytes;
use futures_util::Stream;

use super::caller::Admin;
use super::error::{Error, ErrorKind, Result};
use crate::backup::{self, Import, ImportError, Imported};
use crate::store::StoreError;

/// These options have the meanings of the same fields of [`Import`].
#[derive(Clone, Copy, Debug)]
pub struct ImportOptions {
    pub pause: bool,
    pub dry_run: bool,
    pub max_message_bytes: Option<u64>,
}

impl Admin {
    pub fn export(&self) -> impl Stream<Item = std::result::Result<Bytes, StoreError>> + use<> {
        tracing::info!(act = "export", "an operator exports the store");
        backup::export(&self.context.store)
    }

    /// Adds the messages of an export. The lines before an error stay imported, and the error's
    /// text says how many messages they added.
    pub async fn import<E: ToString>(
        &self,
        options: ImportOptions,
        lines: &mut (impl Stream<Item = std::result::Result<Bytes, E>> + Unpin),
    ) -> Result<Imported> {
        let import = Import {
            store: self.context.store.clone(),
            metrics: self.context.metrics.clone(),
            endpoint: Some(self.context.endpoint.clone()),
            max_message_bytes: options.max_message_bytes,
            pause: options.pause,
            dry_run: options.dry_run,
        };
        let mut imported = Imported::default();
        let outcome = import.run(lines, &mut imported).await;
        let Imported { added, paused, .. } = imported;
        if !import.dry_run {
            let (skipped, complete) = (imported.skipped, outcome.is_ok());
            tracing::info!(
                act = "import",
                added,
                skipped,
                paused,
                complete,
                "an operator imported messages"
            );
        }
        let Err(error) = outcome else {
            return Ok(imported);
        };
        let kind = match error {
            ImportError::Line(..) | ImportError::Upload(_) => ErrorKind::Invalid,
            ImportError::Full => ErrorKind::StoreFull,
            ImportError::Store(_) => ErrorKind::Unavailable,
        };
        let mut text = error.to_string();
        if added > 0 {
            text += &format!(". Messages added before that: {added}; a second import skips them");
        }
        if paused {
            text += ". Releases are paused";
        }
        Err(Error::new(kind, text))
    }
}
