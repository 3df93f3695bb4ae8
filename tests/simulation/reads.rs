//! This file compares each way to read the store with the model.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use itertools::Itertools;
use xdelay::store::local::{Engine, Error};
use xdelay::store::{ListQuery, Loaded, Mark, MessageKey, Position, Stored, TargetFilter};

use crate::model::{Message, Model, View};
use crate::traffic::Traffic;

pub fn everything() -> ListQuery {
    ListQuery {
        targets: TargetFilter::default(),
        from: Position::default(),
        until_ms: u64::MAX,
        max_messages: usize::MAX,
        max_bytes: usize::MAX,
    }
}

pub fn view(engine: &Engine) -> Result<View, Error> {
    let messages = engine.list(&everything())?.messages;
    let mut superseded = HashSet::new();
    for stored in messages.iter().filter(|it| it.in_doubt) {
        if let Some(key) = stored.record.key()
            && engine
                .find(&key)?
                .is_none_or(|holder| holder.receipt != stored.receipt)
        {
            superseded.insert(stored.receipt);
        }
    }
    let marks = engine.config.settings::<Mark>().into_iter();
    let load = |stored: Stored| match stored.body_bytes {
        0 => Ok(Loaded {
            stored,
            body: Bytes::new(),
        }),
        _ => engine.load(stored.receipt).map(Option::unwrap),
    };
    Ok(View {
        messages: messages.into_iter().map(load).try_collect()?,
        marks: marks
            .map(|(target, it)| (target, it.routing_type))
            .collect(),
        superseded,
    })
}

pub fn check(engine: &Engine, model: &Model, traffic: &mut Traffic) -> Result<(), Error> {
    let key = traffic.key(model);
    let expected = model.find(&key).map(|rank| &model.owed[&rank]);
    assert_same("find", engine.find(&key)?.as_slice(), expected);
    if let MessageKey::Receipt(receipt) = key {
        assert_same_with_bodies("load", engine.load(receipt)?.as_slice(), expected);
    }
    if let MessageKey::Id(target, _, id) = &key {
        let mut found = engine.find_by_id(target, id)?;
        found.sort_by_key(Stored::position);
        assert_same("find by id", &found, model.find_by_id(target, id));
    }

    let target = traffic.target();
    let filter = TargetFilter {
        vhost: traffic.rng.bool().then(|| target.vhost.to_string()),
        exchange: traffic.rng.bool().then(|| target.exchange.to_string()),
    };
    let selected = |from_ms, before_ms| {
        let range = model.owed.range((from_ms, 0)..(before_ms, 0));
        range
            .map(|(_, it)| it)
            .filter(|it| filter.matches(&it.record.target))
    };
    let mut edges_ms = [traffic.time(), traffic.time()];
    edges_ms.sort_unstable();
    let [first_ms, last_ms] = edges_ms;
    let counts = [selected(0, first_ms), selected(first_ms, last_ms)].map(|it| it.count() as u64);
    assert_eq!(engine.timeline(&filter, &edges_ms)?, counts, "timeline");

    let (mut listed, mut next) = (Vec::new(), Some(Position::at(first_ms)));
    while let Some(from) = next {
        let page = engine.list(&ListQuery {
            targets: filter.clone(),
            from,
            until_ms: last_ms,
            max_messages: traffic.rng.usize(1..=2 + model.owed.len() / 2),
            max_bytes: traffic.rng.usize(..50_000),
        })?;
        listed.extend(page.messages);
        next = page.next;
    }
    assert_same("list", &listed, selected(first_ms, last_ms + 1));

    let mut expected = BTreeMap::new();
    for Message { record, .. } in model.owed.values() {
        expected
            .entry(record.target.clone())
            .or_insert((0, record.due_ms))
            .0 += 1;
    }
    let stats = engine.target_stats()?.into_iter();
    let stats = stats.map(|it| (it.target, (it.messages, it.first_due_ms)));
    assert_eq!(BTreeMap::from_iter(stats), expected, "stats");

    // A row adds a few bytes of its own to the envelope and the body.
    let sizes = model
        .owed
        .values()
        .map(|it| it.record.envelope.len() + it.body.len());
    let (least, (messages, bytes)) = (sizes.sum::<usize>() as u64, engine.totals());
    assert!(
        (least..=least + 64 * messages).contains(&bytes),
        "total bytes"
    );
    Ok(())
}

/// Compares an export with the model. The tables have to be up to date.
pub fn check_export(engine: &Engine, model: &Model) -> Result<(), Error> {
    let mut exported = Vec::new();
    engine.export(|batch| {
        exported.extend(batch);
        true
    })?;
    let accepted = model.owed.iter().sorted_by_key(|((_, order), _)| *order);
    assert_same_with_bodies("export", &exported, accepted.map(|(_, it)| it));
    Ok(())
}

fn assert_same<'a>(what: &str, read: &[Stored], expected: impl IntoIterator<Item = &'a Message>) {
    for pair in read.iter().zip_longest(expected) {
        let same = pair.both().is_some_and(|(stored, it)| it.is(stored));
        assert!(same, "{what} and the model differ: {pair:?}");
    }
}

fn assert_same_with_bodies<'a>(
    what: &str,
    read: &[Loaded],
    expected: impl IntoIterator<Item = &'a Message>,
) {
    for pair in read.iter().zip_longest(expected) {
        let same = pair
            .both()
            .is_some_and(|(loaded, it)| it.is_with_body(loaded));
        assert!(same, "{what} and the model differ: {pair:?}");
    }
}
