//! The first half of a transaction: locking the targets, and reading the rows that it needs.
//!
//! A target's lock is what orders a cancel and a claim, or two schedules with one id, whichever
//! instances they come from. Locks are taken in the order of the names, so none can deadlock.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use tokio_postgres::Row;

use super::columns::{self, AFTER_HEAD, Head, array, bigint, by_receipt, head};
use super::connection::{Connection, Step, lock_class, step};
use super::members::IDLE_TIMEOUT;
use super::plan::{Candidate, Plan, TargetRow};
use super::timeouts::{LARGE_TRANSACTION_BYTES, cost_bytes, transfer_time};
use super::{PgError, ack_counters};
use crate::message::{Receipt, Target};
use crate::store::{ClaimRequest, ClaimedBatch, Command, MessageKey, Position, Record};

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
const SEQUENCES: &str =
    "SELECT ARRAY(SELECT nextval('xdelay.sequences') FROM generate_series(1, $1::bigint))";
const LINGER: &str = "SELECT set_config('idle_in_transaction_session_timeout', $1, true)";
const BY_SEQUENCE: &str = concat!(
    "SELECT ",
    head!(),
    " FROM xdelay.messages AS m WHERE sequence = ANY($1)"
);
const BY_RECEIPT: &str = concat!(
    "SELECT ",
    head!(),
    " FROM unnest($1::bigint[], $2::bigint[]) AS wanted (origin, number), LATERAL ",
    by_receipt!(),
    " AS m"
);
const BY_ID: &str = concat!(
    "SELECT ",
    head!(),
    " FROM unnest($1::bigint[], $2::bytea[], $3::bytea[]) AS wanted (target, routing_key, id),
    LATERAL (SELECT * FROM xdelay.messages WHERE target = wanted.target AND delay_id = wanted.id
        AND routing_key = wanted.routing_key LIMIT 1) AS m"
);
/// What is due, with the payloads that fit the claim, and the first message that is not due.
const FIRST: &str = concat!(
    "SELECT ",
    head!(),
    ", CASE WHEN fits THEN envelope END, CASE WHEN fits THEN body END
    FROM (SELECT *, count(*) OVER so_far <= $5::bigint
            AND sum(octet_length(envelope) + octet_length(body)) OVER so_far <= $6::bigint AS fits
        FROM (SELECT * FROM xdelay.messages
            WHERE target = $1 AND due_ms >= 0 AND (due_ms, sequence) >= ($2, $3) AND due_ms <= $4
                AND holder IS DISTINCT FROM $7
            ORDER BY due_ms, sequence LIMIT $5::bigint + 1) AS due
        WINDOW so_far AS (ORDER BY due_ms, sequence ROWS UNBOUNDED PRECEDING)) AS m
    UNION ALL (SELECT ",
    head!(),
    ", NULL, NULL FROM xdelay.messages AS m
        WHERE target = $1 AND due_ms >= 0 AND due_ms >= greatest($2, $4 + 1)
            AND holder IS DISTINCT FROM $7
        ORDER BY due_ms, sequence LIMIT 1)"
);

/// Keeps `+ 1` in a statement from overflowing.
const LARGEST: i64 = i64::MAX - 1;

/// What commands and claims refer to.
#[derive(Default)]
pub struct Needs<'a> {
    targets: BTreeSet<Target>,
    sequences: Vec<i64>,
    receipts: Vec<Receipt>,
    /// Each is a target, a routing key and an id.
    ids: Vec<(&'a Target, &'a [u8], &'a [u8])>,
    new_sequences: i64,
    needs_ack_counters: bool,
    claims: &'a [ClaimRequest],
    bytes: usize,
}

impl<'a> Needs<'a> {
    /// `held` has the targets of claimed messages by sequence, and only saves looking them up.
    pub fn of(
        commands: &'a [Command],
        claims: &'a [ClaimRequest],
        held: &HashMap<u64, Target>,
    ) -> Self {
        let mut needs = Self {
            claims,
            bytes: cost_bytes(commands),
            ..Self::default()
        };
        for claim in claims {
            needs.target(&claim.target);
        }
        for command in commands {
            needs.needs_ack_counters |= command.may_need_ack();
            match command {
                Command::Schedule { record, .. } => needs.record(record),
                Command::Restore {
                    record, receipt, ..
                } => {
                    needs.record(record);
                    needs.receipts.push(*receipt);
                }
                Command::Cancel(key) | Command::CancelFromIntake(key) => match key {
                    MessageKey::Id(target, routing_key, id) => {
                        needs.target(target);
                        needs.ids.push((target, routing_key, id));
                    }
                    MessageKey::Receipt(receipt) => needs.receipts.push(*receipt),
                },
                Command::Purge(receipt) => needs.receipts.push(*receipt),
                Command::Reschedule { receipt, .. } => {
                    needs.receipts.push(*receipt);
                    needs.new_sequences += 1;
                }
                Command::Done { sequence } | Command::Unclaim { sequence, .. } => {
                    needs.sequence(*sequence, held);
                }
                Command::Defer {
                    sequence, record, ..
                } => {
                    needs.sequence(*sequence, held);
                    needs.record(record);
                }
                Command::Set { .. } | Command::SetAcked { .. } => {}
            }
        }
        needs
    }

    /// Begins the transaction, fills `plan`, and makes the claims in it.
    pub async fn gather(
        mut self,
        connection: &mut Connection,
        plan: &mut Plan,
    ) -> Result<Vec<ClaimedBatch>, PgError> {
        loop {
            self.lock(connection, plan).await?;
            if plan.targets.len() < self.targets.len() {
                let (vhosts, exchanges) = self.names();
                let create = step!(CREATE, vhosts, exchanges);
                connection.each([step!("ROLLBACK"), create]).await?;
                continue;
            }
            let starts: Vec<_> = self
                .claims
                .iter()
                .map(|claim| plan.target_numbers[&claim.target])
                .map(|number| Some((number, plan.targets[&number].claim_start(plan.member_id)?)))
                .collect();
            let mut steps = self.lookups(plan);
            let lookups = steps.len();
            for (claim, start) in self.claims.iter().zip(&starts) {
                steps
                    .extend(start.map(|(number, from)| first(claim, number, from, plan.member_id)));
            }
            if self.needs_ack_counters {
                steps.push(ack_counters::select(self.names().0));
            }
            let mut named = connection.all(&steps).await?;
            drop(steps);
            if let Some(rows) = named.pop_if(|_| self.needs_ack_counters) {
                plan.ack_counters = rows.iter().map(ack_counters::decode).try_collect()?;
            }
            let mut firsts = named.split_off(lookups).into_iter();
            let named: Vec<_> = named.iter().flatten().map(Head::read).try_collect()?;

            // A receipt does not say which target to lock until it has been looked up.
            let numbers = named.iter().map(|head| head.target);
            let unlocked: HashSet<_> = numbers
                .filter(|it| !plan.targets.contains_key(it))
                .collect();
            if !unlocked.is_empty() {
                let names = step!(NAMES, Vec::from_iter(unlocked));
                let [_, names] = connection.each([step!("ROLLBACK"), names]).await?;
                for row in &names {
                    self.targets.insert(columns::target(row, 0)?);
                }
                continue;
            }
            for head in named {
                plan.load(head);
            }
            let claim = |start: Option<(i64, Position)>| {
                let Some((number, _)) = start else {
                    return Ok(ClaimedBatch::default());
                };
                let rows = candidates(&firsts.next().unwrap_or_default())?;
                Ok(plan.claim(number, rows))
            };
            return starts.into_iter().map(claim).collect();
        }
    }

    async fn lock(&self, connection: &mut Connection, plan: &mut Plan) -> Result<(), PgError> {
        let (vhosts, exchanges) = self.names();
        let mut steps = vec![
            step!("BEGIN"),
            step!(LOCK, vhosts, exchanges, plan.member_id),
        ];
        // Under the locks, so that a target's sequences rise in the order of its commits.
        if self.new_sequences > 0 {
            steps.push(step!(SEQUENCES, self.new_sequences));
        }
        if self.bytes > LARGE_TRANSACTION_BYTES {
            let patience = IDLE_TIMEOUT + transfer_time(self.bytes);
            steps.push(step!(LINGER, patience.as_millis().to_string()));
        }
        let answers = connection.all(&steps).await?;
        if self.new_sequences > 0 {
            plan.sequences = answers[2][0].try_get(0)?;
            plan.sequences.reverse();
        }
        plan.targets.clear();
        for row in &answers[1] {
            let (number, account) = (row.try_get(0)?, account(row)?);
            plan.target_numbers.insert(account.target.clone(), number);
            plan.targets.insert(number, account);
        }
        Ok(())
    }

    fn lookups(&self, plan: &Plan) -> Vec<Step<'a>> {
        let mut steps = Vec::new();
        if !self.sequences.is_empty() {
            steps.push(step!(BY_SEQUENCE, self.sequences.clone()));
        }
        if !self.receipts.is_empty() {
            let origins = array(&self.receipts, |it| it.origin as i64);
            let numbers = array(&self.receipts, |it| it.number as i64);
            steps.push(step!(BY_RECEIPT, origins, numbers));
        }
        if !self.ids.is_empty() {
            let targets = array(&self.ids, |(target, ..)| plan.target_numbers[*target]);
            let routing_keys: Vec<&'a [u8]> = array(&self.ids, |(_, key, _)| *key);
            let ids: Vec<&'a [u8]> = array(&self.ids, |(.., id)| *id);
            steps.push(step!(BY_ID, targets, routing_keys, ids));
        }
        steps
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

    fn sequence(&mut self, sequence: u64, held: &HashMap<u64, Target>) {
        self.sequences.push(bigint(sequence));
        if let Some(target) = held.get(&sequence) {
            self.target(target);
        }
    }

    fn target(&mut self, target: &Target) {
        if !self.targets.contains(target) {
            self.targets.insert(target.clone());
        }
    }
}

fn first(claim: &ClaimRequest, number: i64, from: Position, session: i32) -> Step<'static> {
    step!(
        FIRST,
        number,
        bigint(from.due_ms),
        bigint(from.sequence),
        bigint(claim.now_ms).min(LARGEST),
        bigint(claim.max_messages).min(LARGEST),
        bigint(claim.max_bytes),
        session,
    )
}

fn candidates(rows: &[Row]) -> Result<Vec<Candidate>, PgError> {
    let mut candidates = Vec::with_capacity(rows.len());
    for row in rows {
        let content = columns::bytes(row, AFTER_HEAD)?.zip(columns::bytes(row, AFTER_HEAD + 1)?);
        candidates.push((Head::read(row)?, content));
    }
    candidates.sort_by_key(|(head, _)| head.position());
    Ok(candidates)
}

fn account(row: &Row) -> Result<TargetRow, PgError> {
    let next: (Option<i64>, Option<i64>) = (row.try_get(5)?, row.try_get(6)?);
    let mut account = TargetRow {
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
        account.drop_holder();
    }
    Ok(account)
}
