//! The second half of a transaction: the statements that make the tables match a plan.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::columns::{Head, array, bigint};
use super::connection::{Step, step};
use super::plan::{Plan, Source, TargetRow};
use super::{ack_counters, settings};

const DELETE: &str = "DELETE FROM xdelay.messages WHERE sequence = ANY($1)";
const MARK: &str = "UPDATE xdelay.messages SET holder = $2, in_doubt = $3 WHERE sequence = ANY($1)";
const SUPERSEDE: &str = "UPDATE xdelay.messages SET routing_key = NULL WHERE sequence = ANY($1)";
const SHIFT: &str = "
    UPDATE xdelay.messages SET sequence = $2, due_ms = $3, holder = NULL, in_doubt = $4
    WHERE sequence = $1";
const INSERT: &str = "
    INSERT INTO xdelay.messages
        (sequence, target, due_ms, origin, number, in_doubt, delay_id, routing_key, payload)
    SELECT unnest($1::bigint[]), unnest($2::bigint[]), unnest($3::bigint[]), unnest($4::bigint[]),
        unnest($5::bigint[]), unnest($6::boolean[]), unnest($7::bytea[]), unnest($8::bytea[]),
        unnest($9::bytea[])";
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
    let (mut deleted, mut added, mut steps) = (Vec::new(), Vec::new(), Vec::new());
    let (mut marked, mut superseded) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for entry in &plan.entries {
        let head = &entry.head;
        if let (Source::Table(was), false) = (&entry.source, entry.removed)
            && was.routing_key != head.routing_key
        {
            superseded.push(bigint(head.sequence));
        }
        match &entry.source {
            Source::New(_) if entry.removed => {}
            Source::New(payload) => added.push((head, payload)),
            Source::Table(was) if entry.removed => deleted.push(bigint(was.sequence)),
            Source::Table(was) if was.sequence != head.sequence => steps.push(step!(
                SHIFT,
                bigint(was.sequence),
                bigint(head.sequence),
                bigint(head.due_ms),
                head.in_doubt,
            )),
            Source::Table(was) if (was.holder, was.in_doubt) != (head.holder, head.in_doubt) => {
                let alike = marked.entry((head.holder, head.in_doubt)).or_default();
                alike.push(bigint(head.sequence));
            }
            Source::Table(_) => {}
        }
    }
    for ((holder, in_doubt), sequences) in marked {
        steps.push(step!(MARK, sequences, holder, in_doubt));
    }
    // These two go ahead of the insert, which may use an id or a receipt again.
    if !superseded.is_empty() {
        steps.push(step!(SUPERSEDE, superseded));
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

fn insert<'a>(rows: &[(&'a Head, &'a Bytes)]) -> Step<'a> {
    step!(
        INSERT,
        array(rows, |(head, _)| bigint(head.sequence)),
        array(rows, |(head, _)| head.target),
        array(rows, |(head, _)| bigint(head.due_ms)),
        array(rows, |(head, _)| head.receipt.origin as i64),
        array(rows, |(head, _)| head.receipt.number as i64),
        array(rows, |(head, _)| head.in_doubt),
        array(rows, |&(head, _)| head.id.as_deref()),
        array(rows, |&(head, _)| head.routing_key.as_deref()),
        array(rows, |&(_, payload)| &**payload),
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
