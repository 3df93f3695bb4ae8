//! These tests use lapin to replay what messaging frameworks send.

use futures_util::StreamExt;
use lapin::Confirmation;
use lapin::options::BasicNackOptions;
use lapin::types::AMQPValue;
use serde_json::json;

use super::test_connection::*;
use crate::support::*;

const INT: AMQPValue = AMQPValue::LongInt(DELAY_MS as i32);
const LONG: AMQPValue = AMQPValue::LongLongInt(DELAY_MS);
const DOUBLE: AMQPValue = AMQPValue::Double(DELAY_MS as f64);

/// Each value asks for `DELAY_MS`.
async fn assert_all_delay(case: &Case, inbox: &mut Inbox, messages: Vec<Message>) {
    let (count, sent_ms) = (messages.len(), now_ms());
    case.client.send_all(messages).await;
    for arrival in inbox.take(count).await {
        assert_waited(arrival, sent_ms);
    }
}

#[tokio::test]
async fn spring_makes_the_header_positive_and_sends_the_message_round_again() {
    let (case, mut inbox) = Case::routed("direct").await;
    let mut arrival = case.assert_delays(&mut inbox, case.message(INT)).await;
    let copy = |arrival: &Arrival| case.message(0).with(|_| arrival.properties.clone());
    for _ in 0..2 {
        let again = copy(&arrival).delay(delay_header(&arrival).abs());
        arrival = case.assert_delays(&mut inbox, again).await;
    }
    let untouched = case.fate(&mut inbox, copy(&arrival)).await;
    assert_eq!(untouched, Fate::Delivered);
}

#[tokio::test]
async fn spring_publishes_in_a_transaction() {
    let (mut case, mut inbox) = Case::routed("direct").await;
    case.client.channel = case.client.connection.create_channel().await.unwrap();
    case.client.channel.tx_select().await.unwrap();
    for _ in 0..2 {
        let sent_ms = now_ms();
        case.client.publish(case.message(LONG)).await.unwrap();
        case.client.channel.tx_commit().await.unwrap();
        assert_waited(inbox.next().await, sent_ms);
    }
}

#[tokio::test]
async fn spring_requeues_a_failure_and_gets_it_back() {
    let case = Case::new().await;
    case.declare(Declare::delayed("direct")).await.unwrap();
    let (client, queue) = (&case.client, case.name(KEY));
    client.queue(&queue, table([])).await;
    client.bind(&queue, &case.exchange, KEY).await;
    let qos = client.channel.basic_qos(1, Default::default());
    qos.await.unwrap();
    let consuming =
        client
            .channel
            .basic_consume(queue.into(), "".into(), Default::default(), table([]));
    let mut consumer = consuming.await.unwrap();
    let mut next = async || within("a message", consumer.next()).await.unwrap().unwrap();

    client.send(case.message(LONG)).await;
    let first = next().await;
    let requeue = BasicNackOptions {
        requeue: true,
        multiple: true,
    };
    first.nack(requeue).await.unwrap();
    let second = next().await;
    assert_eq!((first.redelivered, second.redelivered), (false, true));
    assert_eq!(second.properties, first.properties);
}

#[tokio::test]
async fn masstransit_delays_in_a_fanout_that_feeds_the_endpoint() {
    let case = Case::new().await;
    let endpoint = case.name("endpoint");
    case.client.exchange(&endpoint, "fanout", table([])).await;
    let mut inbox = case.inbox_behind(&endpoint, KEY).await;
    let declare = Declare::delayed("fanout").with(|options| options.auto_delete = true);
    case.declare(declare).await.unwrap();
    case.bind_exchange(&case.exchange, &endpoint).await;

    // The expiration is shorter than the delay, so it must count from the release.
    let expiring = case.message(LONG);
    let expiring = expiring.with(|properties| properties.with_expiration("250".into()));
    let arrival = case.assert_delays(&mut inbox, expiring).await;
    assert_eq!(arrival.properties.expiration(), &Some("250".into()));
}

#[tokio::test]
async fn easynetq_declares_before_every_publish_and_its_versions_disagree() {
    let (case, mut inbox) = Case::routed("direct").await;
    let sent_ms = now_ms();
    for routing in ["direct", "topic", "direct", "topic"] {
        let declaring = Declare::delayed(routing).on(&case.client.channel, &case.exchange);
        declaring.await.unwrap();
        case.client.send(case.message(INT)).await;
    }
    for arrival in inbox.take(4).await {
        assert_waited(arrival, sent_ms);
    }
}

#[tokio::test]
async fn rebus_sends_text_that_is_negative_when_overdue() {
    let (case, mut inbox) = Case::routed("direct").await;
    case.declare(Declare::passive("direct")).await.unwrap();
    let digits = DELAY_MS.to_string();
    let bytes = AMQPValue::ByteArray(digits.as_bytes().into());
    case.assert_delays(&mut inbox, case.message(text(&digits)))
        .await;
    assert_eq!(
        case.fate(&mut inbox, case.message(text("-12"))).await,
        Fate::Delivered
    );
    let sent_ms = now_ms();
    case.client.send(case.message(bytes)).await;
    assert!(inbox.next().await.at_ms() - sent_ms >= DELAY_MS);
}

#[tokio::test]
async fn brighter_sends_a_double_and_redeclares_with_the_plugins_own_type() {
    let case = Case::new().await;
    for routing in ["direct", DELAYED] {
        let transient = Declare::delayed(routing).with(|options| options.durable = false);
        case.declare(transient).await.unwrap();
    }
    let mut inbox = case.inbox(KEY).await;
    case.assert_delays(&mut inbox, case.message(DOUBLE)).await;
}

#[tokio::test]
async fn amqplib_sends_transient_messages_with_a_type_that_fits_the_value() {
    let (case, mut inbox) = Case::routed("direct").await;
    case.declare(Declare::passive("")).await.unwrap();
    let messages = [AMQPValue::ShortInt(DELAY_MS as i16), INT, LONG, DOUBLE]
        .map(|delay| case.message(delay))
        .map(|message| message.with(|properties| properties.with_delivery_mode(1)));
    assert_all_delay(&case, &mut inbox, messages.into()).await;
}

#[tokio::test]
async fn faststream_sends_unsigned_types_and_floats() {
    let (case, mut inbox) = Case::routed("direct").await;
    let delays = [
        AMQPValue::ShortUInt(DELAY_MS as u16),
        AMQPValue::LongUInt(DELAY_MS as u32),
        AMQPValue::Float(DELAY_MS as f32),
    ];
    let messages = delays.map(|delay| case.message(delay));
    assert_all_delay(&case, &mut inbox, messages.into()).await;
}

#[tokio::test]
async fn enqueue_and_hyperf_connect_for_each_message_and_wait_for_no_confirm() {
    let (case, mut inbox) = Case::routed("direct").await;
    let sent_ms = now_ms();
    for delay in [INT, LONG, text(&DELAY_MS.to_string())] {
        let mut request = Client::connect(&case.url).await;
        request.channel = request.connection.create_channel().await.unwrap();
        let declaring = Declare::delayed("direct").on(&request.channel, &case.exchange);
        declaring.await.unwrap();
        let confirm = request.publish(case.message(delay)).await.unwrap();
        assert_eq!(confirm.await.unwrap(), Confirmation::NotRequested);
        request.connection.close(200, "".into()).await.unwrap();
    }
    for arrival in inbox.take(3).await {
        assert_waited(arrival, sent_ms);
    }
}

#[tokio::test]
async fn watermill_gets_no_header_but_text() {
    let (case, mut inbox) = Case::routed("fanout").await;
    let message = case.message(text(&DELAY_MS.to_string()));
    let message = message.header("_watermill_message_uuid", text("7"));
    let arrival = case.assert_delays(&mut inbox, message).await;
    let mut not_text = arrival.header_names();
    not_text.retain(|name| !matches!(arrival.header(name), Some(AMQPValue::LongString(_))));
    assert_eq!(not_text, case.expect(vec![], vec!["x-delay"]));
}

/// This behaviour needs a flag, so the case always runs against a gateway of its own.
#[tokio::test]
async fn terraform_makes_the_exchange_over_http_and_no_client_declares_it() {
    let vhost = Vhost::new().await;
    let (_sidecar, url) = start_gateway(&vhost, &["--delayed-exchange", "case-*"]).await;
    let case = Case::at(url, Way::Gateway).await;
    let path = format!("exchanges/{}/{}", vhost.name, case.exchange);
    let exchange = json!({ "type": "direct", "durable": true });
    vhost.management.put(&path, exchange).await;
    let mut inbox = case.inbox(KEY).await;
    case.assert_delays(&mut inbox, case.message(LONG)).await;
}
