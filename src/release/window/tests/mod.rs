//! These tests run the window against a model of the broker, in fixed cases and in seeded orders of
//! events.

mod simulated_broker;
mod simulated_lane;

use itertools::Itertools;

use super::*;
use crate::release::unconfirmed::SLOW_TICKS;
use simulated_broker::{Fate, close};
use simulated_lane::{Lane, MEMORY};

const STUCK: u8 = 0;
const HEALTHY: u8 = 1;
const STALL: usize = STALLED_TICKS as usize;

/// Returns a lane whose channel has used both queues before one queue gets stuck.
fn after_a_lost_majority(parked_max: usize) -> Lane {
    let mut lane = Lane::new(parked_max);
    lane.add([STUCK, HEALTHY]);
    lane.run(0);
    lane.broker.borrow_mut().stuck.insert(STUCK);
    lane
}

fn recover(lane: &mut Lane) {
    lane.broker.borrow_mut().stuck.clear();
    lane.run(STALL);
    assert!(lane.window.is_empty() && lane.claimed.is_empty() && lane.due.is_empty());
    assert_eq!(lane.memory.available_permits(), MEMORY);
}

#[test]
fn a_stuck_queue_costs_other_keys_one_stall_and_no_key_its_order() {
    let mut lane = after_a_lost_majority(20_000);
    lane.add([STUCK, HEALTHY].repeat(3000));
    lane.run(SLOW_TICKS as usize);
    assert_eq!(lane.memory.available_permits(), MEMORY);
    assert!(lane.window.stall().is_none());

    lane.run(STALL - SLOW_TICKS as usize);
    assert_eq!(lane.queue(HEALTHY), lane.numbers_of(HEALTHY));
    let stall = lane.window.stall().unwrap();
    assert_eq!((stall.messages, stall.address.1[0]), (96, STUCK));

    recover(&mut lane);
    assert_eq!(lane.queue(STUCK), lane.numbers_of(STUCK));
}

#[test]
fn a_channel_that_waits_for_a_queue_keeps_only_the_messages_that_it_has() {
    let mut lane = Lane::new(20_000);
    lane.broker.borrow_mut().stuck.insert(STUCK);
    lane.add([STUCK, HEALTHY].repeat(5));
    lane.run(STALL);
    lane.add([STUCK, HEALTHY].repeat(500));
    lane.run(0);
    assert_eq!(lane.queue(HEALTHY), lane.numbers_of(HEALTHY)[5..]);

    recover(&mut lane);
    for key in [STUCK, HEALTHY] {
        assert_eq!(
            lane.queue(key).into_iter().sorted().collect_vec(),
            lane.numbers_of(key)
        );
    }
}

#[test]
fn past_the_bound_on_held_messages_the_lane_waits_and_then_postpones() {
    let mut lane = after_a_lost_majority(500);
    lane.add([STUCK].repeat(3000));
    lane.add([HEALTHY]);
    lane.run(POSTPONE_TICKS as usize - STALL);
    assert!(lane.postponed.is_empty() && lane.window.parked() < 500 + CLAIM_MESSAGES);
    lane.run(STALL);
    assert_eq!(lane.queue(HEALTHY), lane.numbers_of(HEALTHY));

    recover(&mut lane);
    let all = lane.queue(STUCK).into_iter().chain(lane.postponed.clone());
    assert_eq!(all.collect_vec(), lane.numbers_of(STUCK));
}

#[test]
fn releases_that_the_broker_has_lost_are_sent_again_in_order() {
    let mut lane = after_a_lost_majority(20_000);
    lane.add([STUCK].repeat(1000));
    lane.run(STALL);
    lane.broker.borrow_mut().lose_pending();
    lane.broker.borrow_mut().stuck.clear();
    lane.run(RESEND_TICKS as usize - STALL - 2);
    assert!(lane.window.stall().is_some());

    recover(&mut lane);
    assert_eq!(lane.queue(STUCK), lane.numbers_of(STUCK));
    assert!(lane.in_doubt.contains(&2) && lane.failed.is_empty());
}

#[test]
fn a_long_stall_repeats_one_message_of_its_key_at_growing_intervals() {
    let mut lane = after_a_lost_majority(20_000);
    lane.add([STUCK].repeat(1000));
    lane.run(STALL);
    let before = lane.broker.borrow().published();
    lane.run(16 * RESEND_TICKS as usize);
    assert_eq!(lane.broker.borrow().published() - before, 4);

    lane.add([HEALTHY]);
    lane.run(0);
    assert_eq!(lane.queue(HEALTHY), lane.numbers_of(HEALTHY));
}

#[test]
fn an_alarm_is_no_stall() {
    let mut lane = Lane::new(20_000);
    lane.broker.borrow_mut().has_alarm = true;
    lane.add([HEALTHY].repeat(1000));
    lane.run(10 * STALL);
    assert!(lane.window.stall().is_none() && lane.claimed.len() == SHARED_MESSAGES);
}

#[test]
fn a_pause_of_the_whole_broker_lets_no_message_pass_one_with_its_key() {
    let mut lane = Lane::new(20_000);
    lane.broker.borrow_mut().is_paused = true;
    lane.add([STUCK, HEALTHY].repeat(500));
    lane.run(10 * STALL);
    assert!(lane.window.stall().is_none());
    assert_eq!(lane.window.parked(), 1000 - SHARED_MESSAGES);
}

#[test]
fn a_failure_that_comes_after_the_memory_was_given_back_still_counts() {
    let mut lane = Lane::new(20_000);
    lane.broker.borrow_mut().stuck.insert(STUCK);
    lane.broker
        .borrow_mut()
        .fates
        .extend([(0, Fate::Nacked), (1, Fate::Unroutable)]);
    lane.add([STUCK; 2]);
    lane.run(STALL);
    lane.broker.borrow_mut().stuck.clear();
    lane.broker.borrow_mut().work(0, usize::MAX);
    // The failed messages would arrive if the window sent them again.
    lane.broker.borrow_mut().fates.clear();
    recover(&mut lane);
    assert_eq!(
        lane.failed,
        [(0, Reason::Nacked), (1, Reason::Unroutable)].into()
    );
}

#[test]
fn a_message_that_ends_the_connection_is_found_and_then_sent_alone() {
    let mut lane = Lane::new(20_000);
    lane.broker
        .borrow_mut()
        .fates
        .insert(50, Fate::ClosesConnection);
    lane.add([HEALTHY].repeat(100));
    lane.run(0);
    assert_eq!(lane.failed, [(50, Reason::Refused)].into());
    assert_eq!(lane.confirmed.len(), 99);

    let before = lane.queue(HEALTHY).len();
    lane.due.extend([49, 50]);
    lane.add([HEALTHY].repeat(100));
    lane.run(0);
    assert_eq!(lane.queue(HEALTHY).len(), before + 101);
    assert_eq!(lane.broker.borrow().shared_connections_ended, 1);
}

#[test]
fn a_message_is_not_blamed_for_what_ended_a_shared_connection() {
    let mut lane = Lane::new(20_000);
    lane.add([HEALTHY]);
    lane.claim(1);
    lane.broker
        .borrow_mut()
        .close(0, BrokerError::ConnectionClosed(close(541)));
    recover(&mut lane);
    assert!(lane.failed.is_empty() && lane.confirmed.len() == 1);
}

/// Odd seeds also close channels and connections, which may repeat messages.
#[test]
fn no_order_of_events_loses_repeats_or_wrongly_fails_a_message() {
    for seed in 0..300 {
        let (mut random, mut lane) = (fastrand::Rng::with_seed(seed), Lane::new(usize::MAX));
        let fates = [
            Fate::Unroutable,
            Fate::Nacked,
            Fate::ClosesChannel,
            Fate::ClosesConnection,
        ];
        let (cuts, keys) = (seed % 2 == 1, random.u8(1..50));
        for _ in 0..20 {
            let fate = fates[random.usize(..if cuts { 4 } else { 2 })];
            lane.broker
                .borrow_mut()
                .fates
                .insert(random.u64(..2000), fate);
        }
        let mut has_waited = false;
        for _ in 0..400 {
            let (broker, size) = (lane.broker.clone(), random.usize(1..300));
            let channel = random.choice(0..broker.borrow().channels.len());
            match (random.u8(..20), channel) {
                (0, _) => lane.add(Vec::from_iter((0..size).map(|_| random.u8(..keys)))),
                (1..6, _) => drop(lane.claim(size)),
                (6..11, Some(channel)) => broker.borrow_mut().work(channel, size),
                (11..15, _) => drop(lane.hear(size)),
                (15..17, _) => (0..size % 8).for_each(|_| lane.tick()),
                (17, _) if random.bool() => drop(broker.borrow_mut().stuck.pop_first()),
                (17, _) => drop(broker.borrow_mut().stuck.insert(random.u8(..keys))),
                (18, _) if size < 30 => {
                    lane.window.put_back_parked();
                    lane.settle();
                }
                (19, Some(channel)) if cuts && size < 100 => {
                    broker
                        .borrow_mut()
                        .close(channel, BrokerError::Lost(String::new()));
                }
                _ => {}
            }
            has_waited |= lane
                .window
                .aside
                .iter()
                .any(|unconfirmed| unconfirmed.addresses().any(|it| !unconfirmed.blocks(it)));
            let arrived = |number: &u64| lane.queue(lane.keys[*number as usize]).contains(number);
            let first = lane.due.first();
            assert!(
                !first.is_some_and(|it| arrived(it) && !lane.in_doubt.contains(it)),
                "seed {seed}"
            );
        }
        recover(&mut lane);

        let broker = lane.broker.borrow();
        let doomed = broker.fates.range(..lane.keys.len() as u64).map(|it| it.0);
        assert!(doomed.eq(lane.failed.keys()), "seed {seed}");
        for key in 0..keys {
            let (mut expected, mut arrived) = (lane.numbers_of(key), lane.queue(key));
            expected.retain(|it| !lane.failed.contains_key(it));
            assert!(
                expected.iter().all(|it| lane.confirmed.contains(it)),
                "seed {seed}"
            );
            if cuts {
                arrived = arrived.into_iter().unique().collect();
            }
            // Only a channel that waits for a queue lets later messages for its keys pass.
            if has_waited {
                arrived.sort();
            }
            assert_eq!(arrived, expected, "seed {seed}");
        }
    }
}
