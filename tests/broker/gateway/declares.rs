//! Exchanges are declared and deleted as with the plugin.

use amq_protocol::protocol::exchange::Declare;
use lapin::types::FieldTable;

use super::bare_client::declare;
use super::*;

#[tokio::test]
async fn every_routing_type_routes_when_the_message_is_due() {
    let gated = Gated::new().await;
    let mut inbox = gated.direct.consume("q").await;
    let types = [
        ("direct", "a.b"),
        ("topic", "a.*"),
        ("fanout", ""),
        ("headers", ""),
    ];
    let sent = now_ms();
    for (kind, pattern) in types {
        gated
            .client
            .exchange(kind, PLUGIN_TYPE, routing(kind))
            .await;
        gated.client.bind("q", kind, pattern).await;
        let message = Message::to("a.b").through(kind).delay(300);
        gated.client.send(message).await;
    }
    let mut exchanges = Vec::new();
    for arrival in inbox.take(4).await {
        assert_delayed(&arrival, sent, 300);
        assert_eq!(arrival.routing_key, "a.b");
        exchanges.push(arrival.exchange);
    }
    exchanges.sort();
    assert_eq!(exchanges, ["direct", "fanout", "headers", "topic"]);
}

#[tokio::test]
async fn the_first_declaration_needs_a_routing_type_and_wins() {
    let gated = Gated::new().await;
    let mut bare = gated.bare().await;
    let unusable = [
        FieldTable::default(),
        routing(PLUGIN_TYPE),
        routing("nonsense"),
    ];
    for arguments in unusable.clone() {
        let first = declare("new", PLUGIN_TYPE, arguments, |_| ());
        let close = gated.bare().await.call(first).await.unwrap_err();
        // RabbitMQ 3.10 has another code for a type that it does not know.
        assert!(
            close.code == 406 || close.text.contains("'nonsense'"),
            "{close}"
        );
    }
    for arguments in unusable.into_iter().chain([routing("topic")]) {
        let again = declare("later", PLUGIN_TYPE, arguments, |_| ());
        bare.call(again).await.unwrap();
    }
    let direct = declare("later", "direct", routing("direct"), |_| ());
    Bare::connect(&gated.vhost)
        .await
        .call(direct)
        .await
        .unwrap();
    gated.client.send(later().delay(HOUR_MS)).await;
    gated.assert_pending(1).await;
}

#[tokio::test]
async fn a_declaration_that_differs_is_refused_as_by_the_broker() {
    let gated = Gated::new().await;
    gated
        .client
        .exchange("plain", "topic", Default::default())
        .await;
    let mut bare = gated.bare().await;
    let delayed =
        |name, adjust: fn(&mut Declare)| declare(name, PLUGIN_TYPE, routing("direct"), adjust);
    let same: fn(&mut Declare) = |_| ();
    for (method, code, words) in [
        (delayed("later", |it| it.durable = false), 406, "'durable'"),
        (
            delayed("later", |it| it.auto_delete = true),
            406,
            "'auto_delete'",
        ),
        (delayed("plain", same), 406, "'type'"),
        (
            declare("later", "direct", Default::default(), same),
            406,
            "current is 'x-delayed-message'",
        ),
        (
            delayed("missing", |it| it.passive = true),
            404,
            "no exchange",
        ),
        (delayed("amq.direct", same), 403, "reserved"),
        (delayed(INTAKE, same), 403, "reserved"),
    ] {
        let close = bare.call(method).await.unwrap_err();
        assert!(close.code == code && close.text.contains(words), "{close}");
    }
    for kind in [PLUGIN_TYPE, ""] {
        let passive = declare("later", kind, Default::default(), |it| it.passive = true);
        bare.call(passive).await.unwrap();
    }
}

#[tokio::test]
async fn a_publish_right_behind_a_no_wait_declare_is_held() {
    let gated = Gated::new().await;
    let mut inbox = gated.direct.consume("q").await;
    let mut bare = gated.bare().await;
    bare.send(declare("quick", PLUGIN_TYPE, routing("fanout"), |it| {
        (it.nowait, it.durable, it.auto_delete) = (true, false, true);
    }));
    bare.send(methods::bind("q", "quick"));
    let sent = now_ms();
    bare.publish(Message::to("").through("quick").delay(300));
    let reply = format!("{:?}", bare.reply().await);
    assert!(reply.contains("Queue(BindOk"), "{reply}");
    assert_delayed(&inbox.next().await, sent, 300);
}

#[tokio::test]
async fn an_alternate_exchange_gets_the_message_once_and_when_it_is_due() {
    let gated = Gated::new().await;
    let client = &gated.client;
    client.exchange("rest", "fanout", Default::default()).await;
    client.bind("q", "rest", "").await;
    let mut arguments = routing("direct");
    arguments.insert("alternate-exchange".into(), text("rest"));
    client.exchange("picky", PLUGIN_TYPE, arguments).await;
    let mut inbox = gated.direct.consume("q").await;
    let sent = now_ms();
    client
        .send(Message::to("nobody").through("picky").delay(300))
        .await;
    assert_delayed(&inbox.next().await, sent, 300);
    client.send(later().body("marker")).await;
    assert!(inbox.before("marker").await.is_empty());
}

#[tokio::test]
async fn an_exchange_that_is_made_anew_as_an_ordinary_one_delays_nothing() {
    let gated = Gated::new().await;
    let mut inbox = gated.direct.consume("q").await;
    for deleter in [&gated.client, &gated.direct] {
        gated.client.delete_exchange("later").await;
        gated
            .client
            .exchange("later", PLUGIN_TYPE, routing("direct"))
            .await;
        deleter.delete_exchange("later").await;
        gated
            .client
            .exchange("later", "direct", Default::default())
            .await;
        gated.client.bind("q", "later", "q").await;
        gated.client.send(later().delay(HOUR_MS)).await;
        assert_eq!(inbox.next().await.header("x-delay"), Some(&HOUR_MS.into()));
    }
}

#[tokio::test]
async fn pending_messages_outlive_their_exchange() {
    let gated = Gated::new().await;
    let mut inbox = gated.direct.consume("q").await;
    let sent = now_ms();
    gated.client.send(later().delay(500)).await;
    gated.client.delete_exchange("later").await;
    assert_eq!(
        gated.bare().await.refusal_of(later().delay(1)).await.code,
        404
    );
    gated
        .client
        .exchange("later", PLUGIN_TYPE, routing("topic"))
        .await;
    gated.client.bind("q", "later", "#").await;
    assert_delayed(&inbox.next().await, sent, 500);
}

#[tokio::test]
async fn a_pattern_makes_exchanges_delayed_that_no_client_declares() {
    let gated = Gated::with(&["--delayed-exchange", " jobs.* "]).await;
    let mut inbox = gated.direct.consume("q").await;
    for name in ["jobs.mail", "jobless"] {
        gated
            .direct
            .exchange(name, "fanout", Default::default())
            .await;
        gated
            .client
            .exchange(name, "fanout", Default::default())
            .await;
        gated.client.bind("q", name, "").await;
        gated
            .client
            .send(Message::to("").through(name).delay(HOUR_MS))
            .await;
    }
    assert_eq!(inbox.next().await.exchange, "jobless");
    gated.assert_pending(1).await;
}
