//! Reads an export into a store, in bounded memory.

use std::collections::VecDeque;
use std::hash::Hasher;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use siphasher::sip128::{Hasher128, SipHasher13};

use super::line::{self, Line};
use super::vhost_check::VhostCheck;
use crate::accept::{Batch, Entry, EntryResult};
use crate::broker::Endpoint;
use crate::message::{Receipt, Target};
use crate::names;
use crate::policy::{Policies, Policy};
use crate::store::{
    Command, DefaultDelay, Front, Health, Mark, Pause, Store, StoreError, StoreFuture,
};
use crate::telemetry::Metrics;

/// These two limits keep enough in flight to share an fsync, and little enough that publishers'
/// commits do not wait long behind it.
const BATCH_BYTES: usize = 256 << 10;
const BATCHES_IN_FLIGHT: usize = 8;
/// This is the largest body that RabbitMQ can be set to take.
const SIZE_MAX: u64 = 512 << 20;
/// A line may have this many bytes beside its body, for properties, names and JSON.
const LINE_OVERHEAD: u64 = 2 << 20;

pub struct Import {
    pub store: Store,
    pub metrics: Arc<Metrics>,
    /// This broker is asked whether each vhost exists. Without one, vhosts are not checked.
    pub endpoint: Option<Arc<Endpoint>>,
    /// If this is true, all releases are paused before anything is added.
    pub pause: bool,
    /// If this is true, the lines are checked and nothing is stored.
    pub dry_run: bool,
    /// This value raises the size limit for a message whose line does not start with its size.
    pub max_message_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Imported {
    /// This many messages have been read so far.
    pub messages: u64,
    pub added: u64,
    /// This many messages were not added, because their receipt or id is pending already.
    pub skipped: u64,
    pub marks: u64,
    pub paused: bool,
    /// The warnings describe problems that do not stop the import.
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("line {0}: {1}")]
    Line(u64, String),
    #[error("the upload broke off: {0}")]
    Upload(String),
    #[error("the store is full: free disk space, or raise --max-store-bytes")]
    Full,
    #[error("the store failed: {0}")]
    Store(#[from] StoreError),
}

/// An addition is what one line adds to the store.
#[expect(clippy::large_enum_variant, reason = "nearly every line is a message")]
enum Addition {
    Message(Entry, Bytes),
    Setting(Target, Command),
    Policy(Box<Policy>, Command),
}

/// The parser turns whole lines into additions.
#[derive(Clone, Copy, Default)]
struct Parser {
    lines: u64,
    started: bool,
    messages: u64,
    marks: u64,
    damaged: u64,
    invalid: u64,
}

impl Import {
    /// Imports the export in `text`. After an error, `imported` says what was done before it.
    pub async fn run<E: ToString>(
        &self,
        text: &mut (impl Stream<Item = Result<Bytes, E>> + Unpin),
        imported: &mut Imported,
    ) -> Result<(), ImportError> {
        let mut commits = VecDeque::new();
        let outcome = self.feed(text, &mut commits, imported).await;
        for commit in commits {
            imported.count(&commit.await?);
        }
        outcome
    }

    async fn feed<E: ToString>(
        &self,
        text: &mut (impl Stream<Item = Result<Bytes, E>> + Unpin),
        commits: &mut VecDeque<StoreFuture<Vec<EntryResult>>>,
        imported: &mut Imported,
    ) -> Result<(), ImportError> {
        let (mut parser, mut unread) = (Parser::default(), BytesMut::new());
        let mut vhosts = self.endpoint.as_deref().map(VhostCheck::new);
        let size_max = line::USUAL_SIZE_MAX.max(self.max_message_bytes.unwrap_or(0));
        while let Some(lines) = next_lines(text, &mut unread, &parser, size_max).await? {
            let parse = tokio::task::spawn_blocking(move || {
                let mut additions = Vec::new();
                (parser.read(&lines, &mut additions), additions, parser)
            });
            let (mut result, numbered);
            (result, numbered, parser) = parse.await.map_err(|it| StoreError(it.to_string()))?;
            (imported.messages, imported.marks) = (parser.messages, parser.marks);
            let (mut batch, mut settings) = (Batch::default(), Vec::new());
            let mut policies = Vec::new();
            for (line, addition) in numbered {
                let (target, is_message) = match &addition {
                    Addition::Message(entry, _) => (&entry.request().target, true),
                    Addition::Setting(target, _) => (target, false),
                    Addition::Policy(policy, command) => {
                        policies.push((line, (**policy).clone()));
                        settings.push(command.clone());
                        continue;
                    }
                };
                if let Some(vhosts) = &mut vhosts
                    && let Err(cause) = vhosts
                        .check(&target.vhost, is_message, &mut imported.warnings)
                        .await
                {
                    result = Err(ImportError::Line(line, cause));
                    break;
                }
                match addition {
                    Addition::Message(entry, body) => batch.push(entry, body),
                    Addition::Setting(_, command) | Addition::Policy(_, command) => {
                        settings.push(command)
                    }
                }
            }
            if let Some(&(line, _)) = policies.first() {
                let policies = policies.into_iter().map(|it| it.1).collect();
                let checked = Policies::check_together(self.store.config(), policies);
                checked.map_err(|cause| ImportError::Line(line, cause))?;
            }
            let has_additions = !batch.is_empty() || !settings.is_empty();
            if has_additions && !self.dry_run {
                self.prepare(imported).await?;
                if !settings.is_empty() {
                    self.store.submit(settings).await?;
                }
                commits.push_back(batch.submit(&self.store, &self.metrics));
            }
            result?;
            if commits.len() >= BATCHES_IN_FLIGHT
                && let Some(commit) = commits.pop_front()
            {
                imported.count(&commit.await?);
            }
        }
        imported
            .warnings
            .extend(line::damage_warning(parser.damaged));
        if parser.invalid > 0 {
            imported.warnings.push(format!(
                "the broker would refuse the properties of {} of the messages: each becomes an `invalid` dead letter when it is due",
                parser.invalid
            ));
        }
        match parser.started {
            true => Ok(()),
            false => Err(ImportError::Line(1, "the input is empty".into())),
        }
    }

    async fn prepare(&self, imported: &mut Imported) -> Result<(), ImportError> {
        if *self.store.health().borrow() == Health::Full {
            return Err(ImportError::Full);
        }
        if self.pause && !imported.paused {
            // The pause gets a commit of its own, because release may see a message before the
            // commit that stores it has ended.
            let pause = Command::set_if_absent(Target::everything(), Pause);
            self.store.submit(vec![pause]).await?;
            imported.paused = true;
        }
        Ok(())
    }
}

impl Imported {
    fn count(&mut self, outcomes: &[EntryResult]) {
        for outcome in outcomes {
            self.added += u64::from(matches!(outcome, EntryResult::Stored { .. }));
            self.skipped += u64::from(matches!(outcome, EntryResult::Kept(_)));
        }
    }
}

/// Returns whole lines of about one batch in size, or `None` at the end of the input. The very last
/// line needs no line break.
async fn next_lines<E: ToString>(
    text: &mut (impl Stream<Item = Result<Bytes, E>> + Unpin),
    unread: &mut BytesMut,
    parser: &Parser,
    size_max: u64,
) -> Result<Option<BytesMut>, ImportError> {
    let mut whole = 0;
    while whole < BATCH_BYTES {
        let Some(chunk) = text.next().await else {
            return Ok(Some(unread.split()).filter(|rest| !rest.is_empty()));
        };
        let chunk = chunk.map_err(|error| ImportError::Upload(error.to_string()))?;
        whole = memchr::memrchr(b'\n', &chunk).map_or(whole, |end| unread.len() + end + 1);
        unread.extend_from_slice(&chunk);
        if unread.len() - whole <= BATCH_BYTES {
            continue;
        }
        if whole > 0 {
            break;
        }
        let checked = match parser.started {
            true => check_line_length(unread, size_max),
            false => Err(not_an_export(unread, "this line is far longer")),
        };
        checked.map_err(|cause| ImportError::Line(parser.lines + 1, cause))?;
    }
    Ok(Some(unread.split_to(whole)))
}

/// Refuses a line as soon as its start is too long for the largest message that it may hold.
fn check_line_length(start: &[u8], size_max: u64) -> Result<(), String> {
    let size_max = size_max.max(line::announced_size(start).unwrap_or(0));
    if start.len() as u64 <= size_max.min(SIZE_MAX) / 3 * 4 + LINE_OVERHEAD {
        return Ok(());
    }
    Err(match size_max < SIZE_MAX {
        true => format!(
            "it is too long for a message of {} MiB: if the broker takes larger ones, give --max-message-bytes",
            size_max >> 20
        ),
        false => format!(
            "its message is larger than RabbitMQ's limit of {} MiB",
            SIZE_MAX >> 20
        ),
    })
}

impl Parser {
    /// Parses whole lines, and appends each addition with the number of its line.
    fn read(
        &mut self,
        text: &[u8],
        additions: &mut Vec<(u64, Addition)>,
    ) -> Result<(), ImportError> {
        let text = text.strip_suffix(b"\n").unwrap_or(text);
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', text).chain([text.len()]) {
            let line = &text[start..end];
            let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
            (start, self.lines) = (end + 1, self.lines + 1);
            if !line.trim_ascii().is_empty() {
                let addition = self.read_line(line.trim_ascii());
                let addition = addition.map_err(|cause| ImportError::Line(self.lines, cause))?;
                additions.extend(addition.map(|addition| (self.lines, addition)));
            }
        }
        Ok(())
    }

    fn read_line(&mut self, text: &[u8]) -> Result<Option<Addition>, String> {
        Ok(Some(match Line::parse(text) {
            Ok(Line::Version(line::VERSION)) => {
                self.started = true;
                return Ok(None);
            }
            Ok(Line::Version(version)) => {
                return Err(format!(
                    "this xdelay reads export format {}, and the file has format {version}",
                    line::VERSION
                ));
            }
            Ok(_) if !self.started => return Err(not_an_export(text, "that line is missing")),
            Err(cause) if !self.started => {
                let cause = format!("this line cannot be read: {cause}");
                return Err(not_an_export(text, &cause));
            }
            Err(cause) => return Err(cause),
            Ok(Line::Damaged { messages }) => {
                self.damaged = self.damaged.saturating_add(messages);
                return Ok(None);
            }
            Ok(Line::Mark {
                vhost,
                exchange,
                kind,
            }) => {
                let target = users_exchange(&vhost, &exchange)?;
                self.marks += 1;
                let command = Command::set_if_absent(
                    &target,
                    Mark {
                        routing_type: kind.into(),
                    },
                );
                Addition::Setting(target, command)
            }
            Ok(Line::Front { vhost, exchange }) => {
                line::target(&vhost, &names::front(&exchange))?;
                let target = users_exchange(&vhost, &exchange)?;
                // An imported front may have dead letters coming, so it replaces one that is for
                // bindings.
                let command = Command::set(&target, Front::General);
                Addition::Setting(target, command)
            }
            Ok(Line::DefaultDelay {
                vhost,
                exchange,
                delay_ms,
            }) => {
                let target = users_exchange(&vhost, &exchange)?;
                let command = Command::set_if_absent(&target, DefaultDelay { delay_ms });
                Addition::Setting(target, command)
            }
            Ok(Line::Policy(policy)) => {
                let command = Command::set_if_absent(&policy.name, policy.to_stored(false)?);
                Addition::Policy(policy, command)
            }
            Ok(Line::Message(message)) => {
                // The same line at the same place gets the same receipt in a second import, and
                // two equal lines stay two messages.
                let (entry, body, is_invalid) = message.into_entry(|| {
                    let mut hasher = SipHasher13::new_with_keys(self.messages + 1, 0);
                    hasher.write(text);
                    let (origin, number) = hasher.finish128().as_u64();
                    Receipt { origin, number }
                })?;
                self.invalid += u64::from(is_invalid);
                self.messages += 1;
                Addition::Message(entry, body)
            }
        }))
    }
}

/// Returns the error for a bad first line. It names the kind of file that the bytes show, or else
/// gives `cause`.
fn not_an_export(start: &[u8], cause: &str) -> String {
    let cause = match start {
        // These bytes start a gzip, zstd, xz, bzip2 or zip file.
        [0x1f, 0x8b, ..]
        | [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', ..]
        | [b'B', b'Z', b'h', ..]
        | [b'P', b'K', 3, 4, ..] => "this file is compressed: unpack it",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] | [0, b'{', ..] => {
            "this file is in UTF-16: save it as UTF-8"
        }
        b"{" | [b'[', ..] => "this file is JSON in another layout: give one object on each line",
        _ => cause,
    };
    format!(r#"an export starts with {{"xdelay_export":1}}, but {cause}"#)
}

fn users_exchange(vhost: &str, exchange: &str) -> Result<Target, String> {
    if exchange.is_empty() || names::is_own(exchange.as_bytes()) {
        return Err("the default exchange and xdelay's own cannot be delayed ones".into());
    }
    line::target(vhost, exchange)
}
