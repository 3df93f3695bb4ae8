//! These tests cover the routes into and out of a delayed exchange that work as with the plugin.

use lapin::types::{AMQPValue, FieldArray};
use lapin::uri::AMQPUri;

use super::test_connection::*;
use crate::support::*;

#[tokio::test]
async fn a_headers_exchange_routes_by_headers() {
    let case = Case::new().await;
    case.declare(Declare::delayed("headers")).await.unwrap();
    let queue = case.name("red");
    let mut inbox = case.client.inbox(&queue).await;
    let binding = case.client.channel.queue_bind(
        queue.as_str().into(),
        case.exchange.as_str().into(),
        "".into(),
        Default::default(),
        table([("colour", text("red"))]),
    );
    binding.await.unwrap();

    let blue = case.message(1).header("colour", text("blue"));
    case.client.send(blue).await;
    let red = case.message(DELAY_MS).header("colour", text("red"));
    case.assert_delays(&mut inbox, red).await;
}

#[tokio::test]
async fn cc_and_bcc_get_their_copies_when_due() {
    let (case, to) = Case::routed("direct").await;
    let inboxes = [to, case.inbox("cc").await, case.inbox("bcc").await];
    let keys = |key| AMQPValue::FieldArray(FieldArray::from(vec![text(key)]));
    let message = case.message(DELAY_MS).header("CC", keys("cc"));
    let sent_ms = now_ms();
    case.client.send(message.header("BCC", keys("bcc"))).await;
    for mut inbox in inboxes {
        let arrival = assert_waited(inbox.next().await, sent_ms);
        assert_eq!(arrival.header("CC"), Some(&keys("cc")));
        assert_eq!(arrival.header("BCC"), None);
    }
}

#[tokio::test]
async fn a_message_that_is_dead_lettered_into_the_exchange_is_delayed() {
    let (case, mut inbox) = Case::routed("direct").await;
    let source = case.name("source");
    let arguments = table([
        ("x-message-ttl", 0.into()),
        ("x-dead-letter-exchange", text(&case.exchange)),
        ("x-dead-letter-routing-key", text(KEY)),
    ]);
    case.client.queue(&source, arguments).await;
    let message = Message::to(&source).through("").delay(DELAY_MS);
    let arrival = case.assert_delays(&mut inbox, message).await;
    assert_eq!(arrival.routing_key, KEY);
    assert_eq!(arrival.header_text("x-first-death-queue"), source);
    assert_eq!(arrival.exchange, case.exchange);
}

#[tokio::test]
async fn a_binding_into_the_exchange_delays() {
    let (case, mut inbox) = Case::routed("direct").await;
    let source = case.name("source");
    let ordinary = Declare::ordinary("direct");
    ordinary.on(&case.client.channel, &source).await.unwrap();
    case.bind_exchange(&source, &case.exchange).await;
    let message = case.message(DELAY_MS).through(&source);
    let arrival = case.assert_delays(&mut inbox, message).await;
    assert_eq!(&arrival.exchange, case.expect(&case.exchange, &source));
}

#[tokio::test]
async fn two_delayed_exchanges_in_a_row_deliver_one_copy() {
    let (case, mut inbox) = Case::routed("direct").await;
    let source = case.name("source");
    let delayed = Declare::delayed("direct");
    delayed.on(&case.client.channel, &source).await.unwrap();
    case.bind_exchange(&source, &case.exchange).await;
    let message = case.message(DELAY_MS).through(&source);
    case.assert_delays(&mut inbox, message).await;
    assert!(case.drain(&mut inbox, DELAY_MS).await.is_empty());
}

#[tokio::test]
async fn properties_arrive_as_they_were_sent() {
    let (case, mut inbox) = Case::routed("direct").await;
    let user = case
        .url
        .parse::<AMQPUri>()
        .unwrap()
        .authority
        .userinfo
        .username;
    let message = case.message(DELAY_MS).body([0, 255]).with(|properties| {
        properties
            .with_content_type("application/octet-stream".into())
            .with_correlation_id("order 7".into())
            .with_message_id("reminder 1".into())
            .with_reply_to("answers".into())
            .with_priority(3)
            .with_timestamp(1_700_000_000)
            .with_user_id(user.into())
            .with_expiration("60000".into())
    });
    let sent = message.properties.clone().with_headers(table([]));
    let arrival = case.assert_delays(&mut inbox, message).await;
    assert_eq!(arrival.exchange, case.exchange);
    assert_eq!(arrival.body, [0, 255]);
    assert_eq!(arrival.properties.with_headers(table([])), sent);
}
