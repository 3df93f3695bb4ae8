//! The second half of a transaction: the statements that make the tables match a plan.

use std::collections::BTreeMap;

use super::columns::{array, bigint};
use super::connection::{Step, step};
use super::plan::{Entry, Plan, TargetRow};
use super::{ack_counters, settings};

const DELETE: &str = "DELETE FROM xdelay.messages WHERE sequence = ANY($1)";
const MARK: &str = "UPDATE xdelay.messages SET holder = $2, in_doubt = $3 WHERE sequence = ANY($1)";
/// This statement moves or supersedes rows, and does not touch their bodies. A join by `ctid` leaves
/// the planner one plan, where a join by `sequence` could scan a table that it takes to be empty.
const UPDATE: &str = "
    UPDATE xdelay.messages AS m
    SET sequence = new.sequence, target = new.target, due_ms = new.due_ms, holder = new.holder,
        in_doubt = new.in_doubt, delay_id = new.delay_id, routing_key = new.routing_key,
        envelope = coalesce(new.envelope, m.envelope)
    FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::bigint[], $5::integer[],
        $6::boolean[], $7::bytea[], $8::bytea[], $9::bytea[])
        AS new (old_sequence, sequence, target, due_ms, holder, in_doubt, delay_id, routing_key, envelope)
    WHERE m.ctid = (SELECT ctid FROM xdelay.messages WHERE sequence = new.old_sequence)";
const INSERT: &str = "
    INSERT INTO xdelay.messages
        (sequence, target, due_ms, origin, number, in_doubt, delay_id, routing_key, envelope, body)
    SELECT unnest($1::bigint[]), unnest($2::bigint[]), unnest($3::bigint[]), unnest($4::bigint[]),
        unnest($5::bigint[]), unnest($6::boolean[]), unnest($7::bytea[]), unnest($8::bytea[]),
        unnest($9::bytea[]), unnest($10::bytea[])";
/// The rows are there. Unlike a join, a conflict has only one way to find them.
const ACCOUNTS: &str = "
    INSERT INTO xdelay.targets
        (number, vhost, exchange, messages, bytes, holder, claimed, next_due_ms, next_sequence)
    SELECT unnest($1::bigint[]), unnest($2::bytea[]), unnest($3::bytea[]), unnest($4::bigint[]),
        unnest($5::bigint[]), unnest($6::integer[]), unnest($7::bigint[]), unnest($8::bigint[]),
        unnest($9::bigint[])
    ON CONFLICT (number) DO UPDATE SET
        messages = excluded.messages, bytes = excluded.bytes,
        holder = excluded.holder, claimed = excluded.claimed,
        next_due_ms = excluded.next_due_ms, next_sequence = excluded.next_sequence";

pub fn steps(plan: &Plan) -> Vec<Step<'_>> {
    if cfg!(debug_assertions) {
        plan.assert_invariants();
    }
    let (mut deleted, mut updated, mut added) = (Vec::new(), Vec::new(), Vec::new());
    let (mut marked, mut steps) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for entry in &plan.entries {
        let head = &entry.head;
        match &entry.original {
            None if entry.removed => {}
            None => added.push(entry),
            Some(old) if entry.removed => deleted.push(bigint(old.sequence)),
            Some(old) if old.sequence != head.sequence || old.routing_key != head.routing_key => {
                updated.push((old.sequence, entry));
            }
            Some(old) if (old.holder, old.in_doubt) != (head.holder, head.in_doubt) => {
                let alike = marked.entry((head.holder, head.in_doubt)).or_default();
                alike.push(bigint(head.sequence));
            }
            Some(_) => {}
        }
    }
    for ((holder, in_doubt), sequences) in marked {
        steps.push(step!(MARK, sequences, holder, in_doubt));
    }
    // These two go ahead of the insert, which may use an id or a receipt again.
    if !updated.is_empty() {
        steps.push(update(&updated));
    }
    if !deleted.is_empty() {
        steps.push(step!(DELETE, deleted));
    }
    if !added.is_empty() {
        steps.push(insert(&added));
    }
    // Also where nothing changed. Only a commit that writes waits for the standby, and an answer
    // may rest on another's commit whose wait was broken off.
    if !plan.targets.is_empty() {
        steps.push(accounts(&Vec::from_iter(&plan.targets)));
    }
    for (setting, if_absent) in &plan.setting_changes {
        steps.push(settings::set(setting, *if_absent));
    }
    for (reader, tag) in &plan.ack_changes {
        steps.push(ack_counters::set(reader, *tag));
    }
    steps
}

/// Each row comes with the sequence that it has in the table.
fn update<'a>(rows: &[(u64, &'a Entry)]) -> Step<'a> {
    step!(
        UPDATE,
        array(rows, |(old_sequence, _)| bigint(*old_sequence)),
        array(rows, |(_, it)| bigint(it.head.sequence)),
        array(rows, |(_, it)| it.head.target),
        array(rows, |(_, it)| bigint(it.head.due_ms)),
        array(rows, |(_, it)| it.head.holder),
        array(rows, |(_, it)| it.head.in_doubt),
        array(rows, |&(_, it)| it.head.id.as_deref()),
        array(rows, |&(_, it)| it.head.routing_key.as_deref()),
        array(rows, |&(_, it)| it.envelope.as_deref()),
    )
}

fn insert<'a>(rows: &[&'a Entry]) -> Step<'a> {
    step!(
        INSERT,
        array(rows, |it| bigint(it.head.sequence)),
        array(rows, |it| it.head.target),
        array(rows, |it| bigint(it.head.due_ms)),
        array(rows, |it| it.head.receipt.origin as i64),
        array(rows, |it| it.head.receipt.number as i64),
        array(rows, |it| it.head.in_doubt),
        array(rows, |&it| it.head.id.as_deref()),
        array(rows, |&it| it.head.routing_key.as_deref()),
        array(rows, |&it| it.envelope.as_deref()),
        array(rows, |&it| it.body.as_deref()),
    )
}

fn accounts<'a>(rows: &[(&i64, &'a TargetRow)]) -> Step<'a> {
    step!(
        ACCOUNTS,
        array(rows, |(number, _)| **number),
        array(rows, |&(_, it)| it.target.vhost.as_bytes()),
        array(rows, |&(_, it)| it.target.exchange.as_bytes()),
        array(rows, |(_, it)| it.messages),
        array(rows, |(_, it)| it.bytes),
        array(rows, |(_, it)| it.holder),
        array(rows, |(_, it)| it.claimed),
        array(rows, |(_, it)| it.next.map(|next| bigint(next.due_ms))),
        array(rows, |(_, it)| it.next.map(|next| bigint(next.sequence))),
    )
}
