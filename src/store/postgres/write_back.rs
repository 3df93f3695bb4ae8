//! This file ends a transaction: it makes the queries that bring the tables in line with a
//! [`Plan`].

use std::collections::BTreeMap;

use super::columns::{array, bigint};
use super::connection::{Query, query};
use super::planned_changes::{Entry, Plan, TargetRow};
use super::{ack_counters, settings};

const DELETE: &str = "DELETE FROM xdelay.messages WHERE sequence = ANY($1)";
const SET_CLAIMS: &str =
    "UPDATE xdelay.messages SET holder = $2, in_doubt = $3 WHERE sequence = ANY($1)";
/// This statement moves or supersedes rows, and does not touch their bodies. A join by `ctid`
/// leaves the planner one plan, where a join by `sequence` could scan a table that it takes to be
/// empty.
const UPDATE_ROWS: &str = "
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
/// This statement only ever updates, because the rows exist. It is an upsert because a conflict has
/// only one way to find a row, where a join lets the planner choose.
const UPDATE_TARGETS: &str = "
    INSERT INTO xdelay.targets
        (number, vhost, exchange, messages, bytes, holder, claimed, next_due_ms, next_sequence)
    SELECT unnest($1::bigint[]), unnest($2::bytea[]), unnest($3::bytea[]), unnest($4::bigint[]),
        unnest($5::bigint[]), unnest($6::integer[]), unnest($7::bigint[]), unnest($8::bigint[]),
        unnest($9::bigint[])
    ON CONFLICT (number) DO UPDATE SET
        messages = excluded.messages, bytes = excluded.bytes,
        holder = excluded.holder, claimed = excluded.claimed,
        next_due_ms = excluded.next_due_ms, next_sequence = excluded.next_sequence";

pub fn queries(plan: &Plan) -> Vec<Query<'_>> {
    if cfg!(debug_assertions) {
        plan.assert_invariants();
    }
    let (mut deleted, mut updated, mut added) = (Vec::new(), Vec::new(), Vec::new());
    let (mut claim_changes, mut queries) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for entry in &plan.entries {
        let meta = &entry.meta;
        match &entry.original {
            None if entry.removed => {}
            None => added.push(entry),
            Some(old) if entry.removed => deleted.push(bigint(old.sequence)),
            Some(old) if old.sequence != meta.sequence || old.routing_key != meta.routing_key => {
                updated.push((old.sequence, entry));
            }
            Some(old) if (old.holder, old.in_doubt) != (meta.holder, meta.in_doubt) => {
                let alike = claim_changes
                    .entry((meta.holder, meta.in_doubt))
                    .or_default();
                alike.push(bigint(meta.sequence));
            }
            Some(_) => {}
        }
    }
    for ((holder, in_doubt), sequences) in claim_changes {
        queries.push(query!(SET_CLAIMS, sequences, holder, in_doubt));
    }
    // The update and the delete go before the insert, which may use an id or a receipt again.
    if !updated.is_empty() {
        queries.push(update(&updated));
    }
    if !deleted.is_empty() {
        queries.push(query!(DELETE, deleted));
    }
    if !added.is_empty() {
        queries.push(insert(&added));
    }
    // The targets are written even if nothing has changed. Only a commit that writes waits for the
    // standby, and an outcome may rest on another instance's commit whose wait was broken off.
    if !plan.targets.is_empty() {
        queries.push(update_targets(&Vec::from_iter(&plan.targets)));
    }
    for (setting, if_absent) in &plan.setting_changes {
        queries.push(settings::set(setting, *if_absent));
    }
    for (reader, tag) in &plan.ack_changes {
        queries.push(ack_counters::set(reader, *tag));
    }
    queries
}

/// Makes the query for [`UPDATE_ROWS`]. Each entry comes with the sequence that its row has in the
/// table.
fn update<'a>(rows: &[(u64, &'a Entry)]) -> Query<'a> {
    query!(
        UPDATE_ROWS,
        array(rows, |(old_sequence, _)| bigint(*old_sequence)),
        array(rows, |(_, it)| bigint(it.meta.sequence)),
        array(rows, |(_, it)| it.meta.target),
        array(rows, |(_, it)| bigint(it.meta.due_ms)),
        array(rows, |(_, it)| it.meta.holder),
        array(rows, |(_, it)| it.meta.in_doubt),
        array(rows, |&(_, it)| it.meta.id.as_deref()),
        array(rows, |&(_, it)| it.meta.routing_key.as_deref()),
        array(rows, |&(_, it)| it.envelope.as_deref()),
    )
}

fn insert<'a>(rows: &[&'a Entry]) -> Query<'a> {
    query!(
        INSERT,
        array(rows, |it| bigint(it.meta.sequence)),
        array(rows, |it| it.meta.target),
        array(rows, |it| bigint(it.meta.due_ms)),
        array(rows, |it| it.meta.receipt.origin as i64),
        array(rows, |it| it.meta.receipt.number as i64),
        array(rows, |it| it.meta.in_doubt),
        array(rows, |&it| it.meta.id.as_deref()),
        array(rows, |&it| it.meta.routing_key.as_deref()),
        array(rows, |&it| it.envelope.as_deref()),
        array(rows, |&it| it.body.as_deref()),
    )
}

fn update_targets<'a>(rows: &[(&i64, &'a TargetRow)]) -> Query<'a> {
    query!(
        UPDATE_TARGETS,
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
