//! These tests cover the confirms, transactions, ids and refusals of publishes that the gateway
//! holds.

use std::collections::BTreeMap;

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::basic::AMQPMethod::{Ack, Nack, Return};
use lapin::types::AMQPValue;

use super::bare_client::commit;
use super::*;

#[tokio::test]
async fn confirms_are_exact_among_held_passed_nacked_and_returned_publishes() {
    const COUNT: u64 = 3000;
    let gated = Gated::new().await;
    let full = table([
        ("x-max-length", 0.into()),
        ("x-overflow", text("reject-publish")),
    ]);
    gated.client.queue("full", full).await;
    let mut bare = gated.bare().await;
    bare.call(methods::select_confirms()).await.unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    let (mut open, mut held, mut unroutable) = (BTreeMap::new(), 0, Vec::new());
    for tag in 1..=COUNT {
        let (message, is_acked) = match random.u8(..5) {
            0 => (later(), true),
            1 => (Message::to("full").through(""), false),
            2 => {
                unroutable.push(tag.to_string());
                (Message::to("nobody").through("later"), true)
            }
            _ => {
                held += 1;
                (Message::to("nobody").through("later").delay(HOUR_MS), true)
            }
        };
        bare.publish(message.number(tag as usize));
        open.insert(tag, is_acked);
    }
    let mut returned = Vec::new();
    while !open.is_empty() {
        let (tag, multiple, is_ack) = match bare.reply().await.unwrap() {
            AMQPClass::Basic(Ack(it)) => (it.delivery_tag, it.multiple, true),
            AMQPClass::Basic(Nack(it)) => (it.delivery_tag, it.multiple, false),
            AMQPClass::Basic(Return(_)) => {
                let body = bare.body().await;
                assert!(open.contains_key(&body.parse().unwrap()), "a late return");
                returned.push(body);
                continue;
            }
            other => panic!("{other:?}"),
        };
        assert!(open.contains_key(&tag), "{tag} is settled twice");
        let first = if multiple { 0 } else { tag };
        for (tag, expected) in open.extract_if(first..=tag, |_, _| true) {
            assert_eq!(is_ack, expected, "publish {tag}");
        }
    }
    assert_eq!(returned, unroutable);
    gated.assert_pending(held).await;
    let passed = gated.sidecar.metric("xdelay_gateway_passed_total").await;
    assert_eq!(passed, (COUNT as usize - held) as f64);
}

#[tokio::test]
async fn a_transaction_stores_at_commit_and_discards_at_rollback() {
    let gated = Gated::new().await;
    let mut bare = gated.bare().await;
    bare.call(methods::select_transactions()).await.unwrap();
    bare.publish(later().delay(HOUR_MS));
    bare.call(methods::roll_back()).await.unwrap();
    bare.publish(later().delay(HOUR_MS));
    bare.publish(later());
    bare.call(methods::prefetch(1)).await.unwrap();
    gated.assert_pending(0).await;
    bare.call(commit()).await.unwrap();
    gated.assert_pending(1).await;
    assert_eq!(gated.direct.depth("q").await, 1);

    // The broker refuses its part of the transaction, so the transaction never commits.
    bare.publish(later().delay(HOUR_MS));
    bare.publish(Message::to("q").through("missing"));
    assert_eq!(bare.call(commit()).await.unwrap_err().code, 404);
    gated.client.send(later().delay(HOUR_MS)).await;
    gated.assert_pending(2).await;
}

#[tokio::test]
async fn commits_that_the_broker_has_no_part_in_are_answered_in_their_turn() {
    use amq_protocol::protocol::tx::AMQPMethod::{CommitOk, RollbackOk};

    let gated = Gated::new().await;
    let mut bare = gated.bare().await;
    bare.call(methods::select_transactions()).await.unwrap();
    let commits = [true, true, false, true, false, true];
    for is_commit in commits {
        bare.publish(later().delay(HOUR_MS));
        bare.send(if is_commit {
            commit()
        } else {
            methods::roll_back()
        });
    }
    bare.publish(Message::to("q").through("missing"));
    for is_commit in commits {
        match (bare.reply().await.unwrap(), is_commit) {
            (AMQPClass::Tx(CommitOk(_)), true) | (AMQPClass::Tx(RollbackOk(_)), false) => {}
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(bare.reply().await.unwrap_err().code, 404);
    gated.assert_pending(4).await;
}

#[tokio::test]
async fn a_publisher_without_confirms_that_leaves_at_once_loses_nothing() {
    let gated = Gated::new().await;
    for says_goodbye in [true, false] {
        let mut bare = gated.bare().await;
        for number in 0..2000 {
            let key = format!("order.{number}");
            bare.publish(Message::to(&key).through("later").delay(HOUR_MS));
        }
        if says_goodbye {
            bare.send_on(0, methods::close_connection());
            bare.reply().await.unwrap();
            gated.assert_pending(2000).await;
        }
        bare.flush().await;
    }
    gated.sidecar.await_metric(PENDING, 4000).await;
    gated
        .sidecar
        .await_metric("xdelay_gateway_connections", 1)
        .await;
}

#[tokio::test]
async fn a_message_arrives_whole_with_its_copies_and_may_be_delayed_again() {
    let gated = Gated::new().await;
    let mut inbox = gated.client.consume("q").await;
    let body: Vec<u8> = (0..1_000_000u32).map(|it| (it % 251) as u8).collect();
    let blind = AMQPValue::FieldArray(vec![text("q")].into());
    let mut message = Message::to("nobody").through("later").header("BCC", blind);
    message = message.with(|it| it.with_user_id("guest".into()).with_priority(3));
    let mut bare = gated.bare().await;
    for _ in 0..3 {
        let sent = now_ms();
        bare.publish(message.clone().delay(100).body(body.clone()));
        bare.flush().await;
        let arrival = inbox.next().await;
        assert_delayed(&arrival, sent, 100);
        assert!(arrival.body == body && arrival.header("BCC").is_none());
        assert_eq!(arrival.properties.user_id(), &Some("guest".into()));
        message = later().with(|_| arrival.properties);
    }
    gated.client.send(message).await;
    assert_eq!(inbox.next().await.header("x-delay"), Some(&(-100).into()));
    let overruled = later().header("x-delay", text("ignored")).until(now_ms());
    gated.client.send(overruled).await;
    inbox.next().await.assert_not_early();
    gated.sidecar.await_metric("xdelay_accepted_total", 4).await;
}

#[tokio::test]
async fn an_id_replaces_keeps_and_cancels_in_the_order_sent() {
    let gated = Gated::new().await;
    let mut inbox = gated.direct.consume("q").await;
    let mut replies = gated.client.inbox("replies").await;
    let named = |id| later().header("x-delay-id", text(id));
    let cancel = |id| {
        let cancel = later().header("x-delay-cancel", text(id));
        cancel.with(|it| it.with_reply_to("replies".into()))
    };
    let messages = [
        named("a").delay(HOUR_MS),
        named("b").delay(HOUR_MS),
        named("b")
            .header("x-delay-if-exists", text("keep"))
            .body("dropped"),
        cancel("b"),
        cancel("b"),
        named("a").body("now"),
    ];
    gated.client.send_all(messages).await;
    assert_eq!(inbox.next().await.text(), "now");
    assert_eq!(replies.next().await.text(), "cancelled");
    assert_eq!(replies.next().await.text(), "not-found");
    gated.sidecar.await_metric(PENDING, 0).await;
}

#[tokio::test]
async fn a_bad_message_closes_its_channel_behind_the_confirms_ahead_of_it() {
    let gated = Gated::new().await;
    let mut bare = gated.bare().await;
    let deep = table([(
        "list",
        AMQPValue::FieldArray(vec![f32::INFINITY.into()].into()),
    )]);
    let bad = [
        (later().delay(1).header("mean", f64::NAN), "header \"mean\""),
        (later().delay(1).header("deep", deep), "header \"deep\""),
        (later().header("x-delay", text("abc")), "x-delay is \"abc\""),
        (later().delay(i64::MAX), "--max-delay"),
        (
            later()
                .delay(1)
                .with(|it| it.with_expiration("soon".into())),
            "expiration",
        ),
    ];
    for (message, words) in bad {
        bare.call(methods::select_confirms()).await.unwrap();
        bare.publish(later().delay(HOUR_MS));
        bare.publish(message.body(vec![0; 20_000]));
        bare.publish(later().delay(HOUR_MS));
        let ack = bare.reply().await.unwrap();
        assert!(matches!(ack, AMQPClass::Basic(Ack(it)) if it.delivery_tag == 1));
        let close = bare.reply().await.unwrap_err();
        assert!(close.code == 406 && close.text.contains(words), "{close}");
    }
    gated.assert_pending(5).await;
    let refusals = r#"xdelay_gateway_refusals_total{code="406"}"#;
    gated.sidecar.await_metric(refusals, 5).await;
}

#[tokio::test]
async fn held_publishes_behind_one_to_a_missing_exchange_are_dropped() {
    let gated = Gated::new().await;
    let mut bare = gated.bare().await;
    bare.call(methods::select_confirms()).await.unwrap();
    bare.publish(later().delay(HOUR_MS));
    bare.reply().await.unwrap();
    bare.publish(Message::to("q").through("missing"));
    (0..100).for_each(|_| bare.publish(later().delay(HOUR_MS)));
    assert_eq!(bare.reply().await.unwrap_err().code, 404);
    bare.call(methods::prefetch(1)).await.unwrap();
    gated.assert_pending(1).await;
}

#[tokio::test]
async fn no_confirm_follows_the_brokers_close_of_a_channel() {
    let gated = Gated::new().await;
    let mut bare = gated.bare().await;
    for _ in 0..20 {
        bare.call(methods::select_confirms()).await.unwrap();
        bare.publish(later());
        bare.publish(later().delay(HOUR_MS));
        bare.publish(later().with(|it| it.with_user_id("another".into())));
        (0..100).for_each(|_| bare.publish(later().delay(HOUR_MS)));
        // After the close, `reply` asserts that the next frame is the new channel's `open-ok`.
        while let Ok(method) = bare.reply().await {
            assert!(matches!(method, AMQPClass::Basic(Ack(_))));
        }
        let answer = bare.call(methods::prefetch(1)).await.unwrap();
        assert!(!matches!(answer, AMQPClass::Basic(Ack(_))));
    }
}
