//! These tests pin the differences between xdelay and the plugin that docs/compatibility.md
//! lists.

use std::time::Duration;

use lapin::Confirmation;
use lapin::options::BasicConsumeOptions;
use lapin::types::{AMQPValue, DecimalValue};

use super::test_connection::Fate::{Closed, Delivered, Held};
use super::test_connection::*;
use crate::support::*;

#[tokio::test]
async fn a_delay_is_honoured_or_refused_whatever_its_form() {
    let (case, mut inbox) = Case::routed("direct").await;
    let decimal = AMQPValue::DecimalValue(DecimalValue {
        scale: 1,
        value: 36_000_005,
    });
    let list = AMQPValue::FieldArray(vec![HOUR_MS.into()].into());
    // The shim does not refuse a bad value. The sidecar makes a dead letter of its message.
    let refused = match case.way {
        Way::Shim => Held,
        _ => Closed(406),
    };
    for (delay, of_xdelay, of_plugin) in [
        (((1_i64 << 32) - 1).into(), Held, Held),
        ((1_i64 << 32).into(), Held, Delivered),
        (i64::MAX.into(), refused, Delivered),
        (text("3600000.5"), Held, Closed(541)),
        (text(" 3600000"), Held, Closed(541)),
        (text("1h"), Held, Closed(541)),
        (decimal, Held, Closed(541)),
        (AMQPValue::Void, Delivered, Closed(541)),
        (text("abc"), refused, Closed(541)),
        (text(""), refused, Closed(541)),
        (true.into(), refused, Delivered),
        (list, refused, Delivered),
    ] {
        let fate = case.fate(&mut inbox, case.message(delay.clone())).await;
        assert_eq!(fate, case.expect(of_xdelay, of_plugin), "{delay:?}");
    }
}

#[tokio::test]
async fn the_headers_name_matches_in_any_letter_case() {
    let (case, mut inbox) = Case::routed("direct").await;
    let headers = table([("X-Delay", HOUR_MS.into())]);
    let message = case
        .message(0)
        .with(|properties| properties.with_headers(headers));
    let fate = case.fate(&mut inbox, message).await;
    assert_eq!(fate, case.expect(Held, Delivered));
}

#[tokio::test]
async fn a_delay_that_fits_a_signed_byte_counts() {
    let (case, mut inbox) = Case::routed("direct").await;
    let message = case.message(AMQPValue::ShortShortInt(100));
    case.client.send(message).await;
    let expected = case.expect(AMQPValue::LongInt(-100), AMQPValue::ShortShortInt(100));
    assert_eq!(inbox.next().await.header("x-delay"), Some(&expected));
}

#[tokio::test]
async fn a_delivery_has_a_32_bit_delay_and_says_when_it_was_due() {
    let (case, mut inbox) = Case::routed("direct").await;
    let arrival = case.assert_delays(&mut inbox, case.message(DELAY_MS)).await;
    let negated = case.expect(AMQPValue::from(-DELAY_MS as i32), (-DELAY_MS).into());
    assert_eq!(arrival.header("x-delay"), Some(&negated));
    let names = ["x-delay", "x-delayed-due", "x-delayed-receipt"];
    assert_eq!(arrival.header_names(), case.expect(&names[..], &names[..1]));
}

#[tokio::test]
async fn a_mandatory_publish_that_is_held_is_not_returned() {
    let (case, mut inbox) = Case::routed("direct").await;
    let mut message = case.message(DELAY_MS);
    message.mandatory = true;
    let sent_ms = now_ms();
    let confirm = case.client.publish(message).await.unwrap();
    let Confirmation::Ack(returned) = confirm.await.unwrap() else {
        panic!("nacked");
    };
    let code = returned.map(|returned| returned.reply_code);
    assert_eq!(code, case.expect(None, Some(312)));
    assert_waited(inbox.next().await, sent_ms);
}

#[tokio::test]
async fn the_alternate_exchange_gets_no_early_copy() {
    let case = Case::new().await;
    let alternate = case.name("alternate");
    case.client.exchange(&alternate, "fanout", table([])).await;
    let mut inbox = case.inbox_behind(&alternate, KEY).await;
    let declare = Declare::delayed("direct").argument("alternate-exchange", text(&alternate));
    case.declare(declare).await.unwrap();

    case.client.send(case.message(DELAY_MS)).await;
    let expected = case.expect(vec![-DELAY_MS], vec![DELAY_MS, -DELAY_MS]);
    let arrivals = inbox.take(expected.len()).await;
    assert_eq!(Vec::from_iter(arrivals.iter().map(delay_header)), expected);
}

#[tokio::test]
async fn a_rollback_discards_the_message() {
    let (case, mut inbox) = Case::routed("direct").await;
    let mut publisher = Client::connect(&case.url).await;
    publisher.channel = publisher.connection.create_channel().await.unwrap();
    publisher.channel.tx_select().await.unwrap();
    publisher.publish(case.message(1)).await.unwrap();
    publisher.channel.tx_rollback().await.unwrap();
    publisher.channel.tx_commit().await.unwrap();
    let came = case.drain(&mut inbox, DELAY_MS).await;
    assert_eq!(came.len(), case.expect(0, 1));
}

#[tokio::test]
async fn topic_routing_delivers() {
    let (case, mut inbox) = Case::routed("topic").await;
    case.client
        .bind(&case.name(KEY), &case.exchange, "a.*")
        .await;
    let mut message = case.message(1);
    message.routing_key = "a.b".into();
    case.client.send(message).await;
    assert_only_xdelay_delivers(&case, &mut inbox).await;
}

#[tokio::test]
async fn a_message_with_no_route_when_due_is_tried_again() {
    let (case, mut inbox) = Case::routed("direct").await;
    let mut message = case.message(1);
    message.routing_key = "late".into();
    case.client.send(message).await;
    assert!(case.drain(&mut inbox, 50).await.is_empty());

    let mut late = case.inbox("late").await;
    assert_only_xdelay_delivers(&case, &mut late).await;
}

#[tokio::test]
async fn an_ordinary_exchange_of_the_same_type_may_be_declared_as_delayed() {
    let case = Case::new().await;
    case.declare(Declare::ordinary("direct")).await.unwrap();
    assert_eq!(case.declare(Declare::delayed("fanout")).await, Err(406));
    let outcome = case.declare(Declare::delayed("direct")).await;
    assert_eq!(outcome, case.expect_by_gateway(Ok(()), Err(406)));
}

#[tokio::test]
async fn a_request_with_direct_reply_to_is_answered() {
    let (case, mut inbox) = Case::routed("direct").await;
    let options = BasicConsumeOptions {
        no_ack: true,
        ..Default::default()
    };
    let address = "amq.rabbitmq.reply-to";
    let replies = case
        .client
        .channel
        .basic_consume(address.into(), "".into(), options, table([]));
    let mut replies = Inbox::new(replies.await.unwrap());
    let request = case
        .message(DELAY_MS)
        .with(|it| it.with_reply_to(address.into()));
    let request = case.assert_delays(&mut inbox, request).await;
    let address = request.properties.reply_to().as_ref().unwrap();
    let mut reply = Message::to(address.as_str()).through("").body("answer");
    reply.mandatory = false;
    case.client.send(reply).await;
    assert_eq!(replies.next().await.text(), "answer");
}

#[tokio::test]
async fn a_delayed_exchange_as_an_alternate_delays_except_at_the_gateway() {
    let (case, mut inbox) = Case::routed("direct").await;
    let source = case.name("source");
    let declare = Declare::ordinary("direct").argument("alternate-exchange", text(&case.exchange));
    declare.on(&case.client.channel, &source).await.unwrap();
    let message = case.message(HOUR_MS).through(&source);
    let fate = case.fate(&mut inbox, message).await;
    assert_eq!(fate, case.expect_by_gateway(Delivered, Held));
}

/// The result is for a message with a delay of 1 ms.
async fn assert_only_xdelay_delivers(case: &Case, inbox: &mut Inbox) {
    if case.way == Way::Plugin {
        inbox.assert_silent(Duration::from_secs(2)).await;
    } else {
        assert_eq!(delay_header(&inbox.next().await), -1);
    }
}
