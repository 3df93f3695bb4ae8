//! This file begins a transaction: it locks the targets, and reads the rows that the commands need.
//!
//! The lock on a target's row orders a cancel and a claim, or two schedules with one id, whichever
//! instances they come from. Targets are locked in the order of their names, so no two transactions
//! deadlock.

use std::collections::BTreeSet;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use tokio_postgres::Row;

use super::columns::{self, AFTER_METADATA, Metadata, array, bigint, by_receipt, metadata};
use super::connection::{Connection, Query, lock_class, query};
use super::members::IDLE_TIMEOUT;
use super::planned_changes::{Candidate, Plan, TargetRow};
use super::timeouts::{LARGE_TRANSACTION_BYTES, cost_bytes, transfer_time};
use super::{PgError, ack_counters};
use crate::message::{Receipt, Target};
use crate::store::{ClaimRequest, ClaimedBatch, Command, MessageKey, Position, Record};

/// This statement locks the targets' rows. Its eighth column is true if another member has open
/// claims on the target and is gone, which shows in that its advisory lock can be taken.
const LOCK: &str = concat!(
    "SELECT t.number, t.messages, t.bytes, t.holder, t.claimed, t.next_due_ms, t.next_sequence,
        t.claimed > 0 AND t.holder <> $3 AND pg_try_advisory_xact_lock_shared(",
    lock_class!(),
    ", t.holder), t.vhost, t.exchange
    FROM unnest($1::bytea[], $2::bytea[]) AS wanted (vhost, exchange), LATERAL (
        SELECT * FROM xdelay.targets
        WHERE vhost = wanted.vhost AND exchange = wanted.exchange FOR UPDATE) AS t"
);
const CREATE: &str = "
    INSERT INTO xdelay.targets (vhost, exchange) SELECT * FROM unnest($1::bytea[], $2::bytea[])
    ON CONFLICT DO NOTHING";
const NAMES: &str = "SELECT vhost, exchange FROM xdelay.targets WHERE number = ANY($1)";
const NEW_SEQUENCES: &str =
    "SELECT ARRAY(SELECT nextval('xdelay.sequences') FROM generate_series(1, $1::bigint))";
const EXTEND_IDLE_TIMEOUT: &str =
    "SELECT set_config('idle_in_transaction_session_timeout', $1, true)";
/// A lookup selects these columns: the metadata, and the envelope if its first byte says that the
/// message repeats.
macro_rules! looked_up {
    () => {
        concat!(
            metadata!(),
            ", CASE WHEN substring(m.envelope FOR 1) = decode('82', 'hex') THEN m.envelope END"
        )
    };
}
/// This statement also selects the body, which the next run of a schedule gets a copy of.
const ENDING_RUNS: &str = concat!(
    "SELECT ",
    looked_up!(),
    ", m.body FROM xdelay.messages AS m WHERE sequence = ANY($1)"
);
const BY_SEQUENCE: &str = concat!(
    "SELECT ",
    looked_up!(),
    " FROM xdelay.messages AS m WHERE sequence = ANY($1)"
);
const BY_RECEIPT: &str = concat!(
    "SELECT ",
    looked_up!(),
    " FROM unnest($1::bigint[], $2::bigint[]) AS wanted (origin, number), LATERAL ",
    by_receipt!(),
    " AS m"
);
const BY_ID: &str = concat!(
    "SELECT ",
    looked_up!(),
    " FROM unnest($1::bigint[], $2::bytea[], $3::bytea[]) AS wanted (target, routing_key, id),
    LATERAL (SELECT * FROM xdelay.messages WHERE target = wanted.target AND delay_id = wanted.id
        AND routing_key = wanted.routing_key LIMIT 1) AS m"
);
/// This statement selects a target's due messages and the first one that is not due. Only the
/// messages that fit the claim come with their envelope and body.
const CLAIM: &str = concat!(
    "SELECT ",
    metadata!(),
    ", CASE WHEN fits THEN envelope END, CASE WHEN fits THEN body END
    FROM (SELECT *, count(*) OVER so_far <= $5::bigint
            AND sum(octet_length(envelope) + octet_length(body)) OVER so_far <= $6::bigint AS fits
        FROM (SELECT * FROM xdelay.messages
            WHERE target = $1 AND due_ms >= 0 AND (due_ms, sequence) >= ($2, $3) AND due_ms <= $4
                AND holder IS DISTINCT FROM $7
            ORDER BY due_ms, sequence LIMIT $5::bigint + 1) AS due
        WINDOW so_far AS (ORDER BY due_ms, sequence ROWS UNBOUNDED PRECEDING)) AS m
    UNION ALL (SELECT ",
    metadata!(),
    ", NULL, NULL FROM xdelay.messages AS m
        WHERE target = $1 AND due_ms >= 0 AND due_ms >= greatest($2, $4 + 1)
            AND holder IS DISTINCT FROM $7
        ORDER BY due_ms, sequence LIMIT 1)"
);

/// Limits are capped at this value, so that `+ 1` in a statement cannot overflow.
const MAX_LIMIT: i64 = i64::MAX - 1;

/// A read set lists everything that a transaction's commands and claims refer to.
#[derive(Default)]
pub struct ReadSet<'a> {
    targets: BTreeSet<Target>,
    sequences: Vec<i64>,
    ending_runs: Vec<i64>,
    receipts: Vec<Receipt>,
    /// Each entry is a target, a routing key and an id.
    ids: Vec<(&'a Target, &'a [u8], &'a [u8])>,
    new_sequences: i64,
    needs_ack_counters: bool,
    claims: &'a [ClaimRequest],
    bytes: usize,
}

impl<'a> ReadSet<'a> {
    /// Collects the read set. `claimed_targets` gives the targets of claimed messages by sequence,
    /// which only saves a round trip.
    pub fn of(
        commands: &'a [Command],
        claims: &'a [ClaimRequest],
        claimed_targets: &HashMap<u64, Target>,
    ) -> Self {
        let mut read_set = Self {
            claims,
            bytes: cost_bytes(commands),
            ..Self::default()
        };
        for claim in claims {
            read_set.target(&claim.target);
        }
        for command in commands {
            read_set.needs_ack_counters |= command.may_need_ack();
            match command {
                Command::Schedule { record, .. } => read_set.record(record),
                Command::Restore {
                    record, receipt, ..
                } => {
                    read_set.record(record);
                    read_set.receipts.push(*receipt);
                }
                Command::Cancel(key) | Command::CancelFromIntake(key) => match key {
                    MessageKey::Id(target, routing_key, id) => {
                        read_set.target(target);
                        read_set.ids.push((target, routing_key, id));
                    }
                    MessageKey::Receipt(receipt) => read_set.receipts.push(*receipt),
                },
                Command::Purge(receipt) => read_set.receipts.push(*receipt),
                Command::Reschedule { receipt, .. } => {
                    read_set.receipts.push(*receipt);
                    read_set.new_sequences += 1;
                }
                Command::Done { sequence } | Command::Unclaim { sequence, .. } => {
                    read_set.sequence(*sequence, claimed_targets);
                }
                Command::Defer {
                    sequence, record, ..
                } => {
                    read_set.sequence(*sequence, claimed_targets);
                    read_set.record(record);
                }
                Command::EndRun {
                    sequence, failed, ..
                } => {
                    read_set.ending_runs.push(bigint(*sequence));
                    read_set.claimed_target(*sequence, claimed_targets);
                    read_set.new_sequences += 1;
                    if let Some(failed) = failed {
                        read_set.record(&failed.0);
                    }
                }
                Command::Set { .. } | Command::SetAcked { .. } => {}
            }
        }
        read_set
    }

    /// Begins the transaction, fills `plan`, and makes the claims in it.
    pub async fn lock_and_read(
        mut self,
        connection: &mut Connection,
        plan: &mut Plan,
    ) -> Result<Vec<ClaimedBatch>, PgError> {
        loop {
            self.lock(connection, plan).await?;
            if plan.targets.len() < self.targets.len() {
                let (vhosts, exchanges) = self.names();
                let create = query!(CREATE, vhosts, exchanges);
                connection.run_each([query!("ROLLBACK"), create]).await?;
                continue;
            }
            let starts: Vec<_> = self
                .claims
                .iter()
                .map(|claim| plan.target_numbers[&claim.target])
                .map(|number| Some((number, plan.targets[&number].claim_start(plan.member_id)?)))
                .collect();
            let mut queries = self.lookups(plan);
            let lookups = queries.len();
            for (claim, start) in self.claims.iter().zip(&starts) {
                queries.extend(
                    start.map(|(number, from)| claim_query(claim, number, from, plan.member_id)),
                );
            }
            if self.needs_ack_counters {
                queries.push(ack_counters::select(self.names().0));
            }
            let mut named = connection.run_all(&queries).await?;
            drop(queries);
            if let Some(rows) = named.pop_if(|_| self.needs_ack_counters) {
                plan.ack_counters = rows.iter().map(ack_counters::decode).try_collect()?;
            }
            let mut claim_results = named.split_off(lookups).into_iter();
            let named: Vec<_> = named.iter().flatten().map(looked_up).try_collect()?;

            // A receipt does not say which target to lock until it has been looked up.
            let numbers = named.iter().map(|(meta, ..)| meta.target);
            let unlocked: HashSet<_> = numbers
                .filter(|it| !plan.targets.contains_key(it))
                .collect();
            if !unlocked.is_empty() {
                let names = query!(NAMES, Vec::from_iter(unlocked));
                let [_, names] = connection.run_each([query!("ROLLBACK"), names]).await?;
                for row in &names {
                    self.targets.insert(columns::target(row, 0)?);
                }
                continue;
            }
            for (meta, repeating_envelope, body) in named {
                let place = plan.load(meta);
                let entry = &mut plan.entries[place];
                entry.repeating_envelope = repeating_envelope;
                entry.body = entry.body.take().or(body);
            }
            let claim = |start: Option<(i64, Position)>| {
                let Some((number, _)) = start else {
                    return Ok(ClaimedBatch::default());
                };
                let rows = candidates(&claim_results.next().unwrap_or_default())?;
                Ok(plan.claim(number, rows))
            };
            return starts.into_iter().map(claim).collect();
        }
    }

    async fn lock(&self, connection: &mut Connection, plan: &mut Plan) -> Result<(), PgError> {
        let (vhosts, exchanges) = self.names();
        let mut queries = vec![
            query!("BEGIN"),
            query!(LOCK, vhosts, exchanges, plan.member_id),
        ];
        // The sequences are drawn under the locks, so that a target's sequences rise in the order
        // of its commits.
        if self.new_sequences > 0 {
            queries.push(query!(NEW_SEQUENCES, self.new_sequences));
        }
        if self.bytes > LARGE_TRANSACTION_BYTES {
            let time_limit = IDLE_TIMEOUT + transfer_time(self.bytes);
            queries.push(query!(
                EXTEND_IDLE_TIMEOUT,
                time_limit.as_millis().to_string()
            ));
        }
        let results = connection.run_all(&queries).await?;
        if self.new_sequences > 0 {
            plan.sequences = results[2][0].try_get(0)?;
            plan.sequences.reverse();
        }
        plan.targets.clear();
        for row in &results[1] {
            let (number, target_row) = (row.try_get(0)?, target_row(row)?);
            plan.target_numbers
                .insert(target_row.target.clone(), number);
            plan.targets.insert(number, target_row);
        }
        Ok(())
    }

    fn lookups(&self, plan: &Plan) -> Vec<Query<'a>> {
        let mut queries = Vec::new();
        if !self.sequences.is_empty() {
            queries.push(query!(BY_SEQUENCE, self.sequences.clone()));
        }
        if !self.ending_runs.is_empty() {
            queries.push(query!(ENDING_RUNS, self.ending_runs.clone()));
        }
        if !self.receipts.is_empty() {
            let origins = array(&self.receipts, |it| it.origin as i64);
            let numbers = array(&self.receipts, |it| it.number as i64);
            queries.push(query!(BY_RECEIPT, origins, numbers));
        }
        if !self.ids.is_empty() {
            let targets = array(&self.ids, |(target, ..)| plan.target_numbers[*target]);
            let routing_keys: Vec<&'a [u8]> = array(&self.ids, |(_, key, _)| *key);
            let ids: Vec<&'a [u8]> = array(&self.ids, |(.., id)| *id);
            queries.push(query!(BY_ID, targets, routing_keys, ids));
        }
        queries
    }

    fn names(&self) -> (Vec<&[u8]>, Vec<&[u8]>) {
        self.targets
            .iter()
            .map(|target| (target.vhost.as_bytes(), target.exchange.as_bytes()))
            .unzip()
    }

    fn record(&mut self, record: &'a Record) {
        self.target(&record.target);
        if let Some(id) = &record.id {
            self.ids.push((&record.target, record.id_scope(), id));
        }
        self.new_sequences += 1;
    }

    fn sequence(&mut self, sequence: u64, claimed_targets: &HashMap<u64, Target>) {
        self.sequences.push(bigint(sequence));
        self.claimed_target(sequence, claimed_targets);
    }

    fn claimed_target(&mut self, sequence: u64, claimed_targets: &HashMap<u64, Target>) {
        if let Some(target) = claimed_targets.get(&sequence) {
            self.target(target);
        }
    }

    fn target(&mut self, target: &Target) {
        if !self.targets.contains(target) {
            self.targets.insert(target.clone());
        }
    }
}

fn claim_query(
    claim: &ClaimRequest,
    number: i64,
    from: Position,
    member_id: i32,
) -> Query<'static> {
    query!(
        CLAIM,
        number,
        bigint(from.due_ms),
        bigint(from.sequence),
        bigint(claim.now_ms).min(MAX_LIMIT),
        bigint(claim.max_messages).min(MAX_LIMIT),
        bigint(claim.max_bytes),
        member_id,
    )
}

/// Reads the columns of [`looked_up`], and the body if the row has one more column.
fn looked_up(row: &Row) -> Result<(Metadata, Option<Bytes>, Option<Bytes>), PgError> {
    let body = match row.len() > AFTER_METADATA + 1 {
        true => columns::bytes(row, AFTER_METADATA + 1)?,
        false => None,
    };
    Ok((
        Metadata::read(row)?,
        columns::bytes(row, AFTER_METADATA)?,
        body,
    ))
}

fn candidates(rows: &[Row]) -> Result<Vec<Candidate>, PgError> {
    let mut candidates = Vec::with_capacity(rows.len());
    for row in rows {
        let content =
            columns::bytes(row, AFTER_METADATA)?.zip(columns::bytes(row, AFTER_METADATA + 1)?);
        candidates.push((Metadata::read(row)?, content));
    }
    candidates.sort_by_key(|(meta, _)| meta.position());
    Ok(candidates)
}

fn target_row(row: &Row) -> Result<TargetRow, PgError> {
    let next: (Option<i64>, Option<i64>) = (row.try_get(5)?, row.try_get(6)?);
    let mut target_row = TargetRow {
        target: columns::target(row, 8)?,
        messages: row.try_get(1)?,
        bytes: row.try_get(2)?,
        holder: row.try_get(3)?,
        claimed: row.try_get(4)?,
        next: next.0.zip(next.1).map(|(due_ms, sequence)| Position {
            due_ms: due_ms as u64,
            sequence: sequence as u64,
        }),
        needs_wake: false,
    };
    if row.try_get(7)? {
        target_row.drop_holder();
    }
    Ok(target_row)
}
