//! Defines the answers to a listing and to a replay of dead letters.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::admin::view::{Content, Match};

const CAUSES_MAX: usize = 5;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeadLetter {
    pub receipt: Option<String>,
    pub id: Option<String>,
    pub vhost: String,
    pub exchange: String,
    pub routing_key: String,
    /// If the letter is a retry, it goes back to this one queue.
    pub queue: Option<String>,
    #[schema(format = DateTime)]
    pub due: Option<String>,
    pub reason: String,
    pub error: String,
    pub body_bytes: usize,
    /// If a replay would leave the letter in its queue, this field says why.
    pub obstacle: Option<String>,
    /// The content is given only if the letter was asked for by its receipt.
    pub content: Option<Content>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct DeadListing {
    pub messages: Vec<DeadLetter>,
    #[serde(flatten)]
    pub scan_report: ScanReport,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct ReplayReport {
    /// The call replayed this many letters, or in a dry run would have.
    pub replayed: u64,
    /// This many letters match, but stay in the queue.
    pub skipped: u64,
    /// These are the first few causes for which letters were skipped.
    pub causes: BTreeSet<String>,
    #[serde(flatten)]
    pub scan_report: ScanReport,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Survey)]
pub struct ScanReport {
    /// The queues held this many letters when the call began, whether they match or not.
    pub total: u64,
    /// This field is true if the call ended at its limit and left letters unread.
    pub more: bool,
    /// This list has a line for each vhost that could not be read.
    pub problems: Vec<String>,
}

impl From<DeadLetter> for Match {
    fn from(letter: DeadLetter) -> Self {
        Self {
            receipt: letter.receipt,
            vhost: letter.vhost,
            exchange: letter.exchange,
            routing_key: letter.routing_key,
            due: letter.due,
        }
    }
}

impl ReplayReport {
    pub(super) fn skip(&mut self, cause: String) {
        self.skipped += 1;
        if self.causes.len() < CAUSES_MAX {
            self.causes.insert(cause);
        }
    }
}
