//! These tests cover bypasses: messages that reach a delayed exchange without a publish through the
//! gateway.

use amq_protocol::protocol::{AMQPClass, basic, exchange, queue};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::gateway::bare_client::{Bare, TUNING, commit};
use crate::gateway::{Gated, PENDING, PLUGIN_TYPE, assert_delayed, later, routing};
use crate::support::*;

const FRONT: &str = "x-delayed.to.later";
const BYPASSED: &str = "xdelay_bypassed_total";
/// This delay is long enough that the kill usually comes first. Either order has to work.
const DELAY_MS: i32 = 2_000;

fn bind(destination: &str, source: &str) -> AMQPClass {
    AMQPClass::Exchange(exchange::AMQPMethod::Bind(exchange::Bind {
        destination: destination.into(),
        source: source.into(),
        routing_key: "q".into(),
        ..Default::default()
    }))
}

fn unbind(destination: &str, source: &str) -> AMQPClass {
    AMQPClass::Exchange(exchange::AMQPMethod::Unbind(exchange::Unbind {
        destination: destination.into(),
        source: source.into(),
        routing_key: "q".into(),
        ..Default::default()
    }))
}

fn get() -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Get(basic::Get {
        queue: "q".into(),
        no_ack: false,
    }))
}

/// Declares a queue whose messages expire at once, to `exchange` and with the key `q`.
async fn dead_letter_to(gated: &Gated, exchange: &str) {
    let arguments = table([
        ("x-message-ttl", 0.into()),
        ("x-dead-letter-exchange", text(exchange)),
        ("x-dead-letter-routing-key", text("q")),
    ]);
    gated.client.queue("brief", arguments).await;
}

/// Sends one message by each bypass that leads to `exchange`, and returns their names.
async fn send_by_every_way_in(gated: &Gated, exchange: &str) -> Vec<&'static str> {
    dead_letter_to(gated, exchange).await;
    let delayed = |message: Message, way_in| message.delay(DELAY_MS.into()).body(way_in);
    let messages = [
        delayed(Message::to("brief").through(""), "dead letter"),
        delayed(Message::to("q").through(exchange), "own port"),
    ];
    gated.direct.send_all(messages).await;
    let path = format!("exchanges/{}/{exchange}/publish", gated.vhost.name);
    let message = json!({
        "routing_key": "q", "payload": "http", "payload_encoding": "string",
        "properties": { "headers": { "x-delay": DELAY_MS } },
    });
    gated.vhost.management.post(&path, message).await;
    vec!["dead letter", "http", "own port"]
}

/// Kills the sidecar once it has the messages. They arrive all the same, and none early.
async fn assert_delayed_across_a_kill(gated: &mut Gated, sent: i64, mut missing: Vec<&str>) {
    gated
        .sidecar
        .await_metric("xdelay_accepted_total", missing.len())
        .await;
    gated.restart().await;
    let mut inbox = gated.client.consume("q").await;
    while !missing.is_empty() {
        let arrival = inbox.next().await;
        assert_delayed(&arrival, sent, DELAY_MS);
        assert_eq!(arrival.routing_key, "q");
        missing.retain(|body| *body != arrival.text());
    }
}

#[tokio::test]
async fn a_front_delays_what_comes_by_any_way_in() {
    let mut gated = Gated::with(&["--front", "later"]).await;
    let sent = now_ms();
    let ways_in = send_by_every_way_in(&gated, FRONT).await;
    assert_delayed_across_a_kill(&mut gated, sent, ways_in).await;
    assert_eq!(gated.sidecar.metric(BYPASSED).await, 0.0);
}

#[tokio::test]
async fn a_gateway_consumer_gets_nothing_early_that_came_round_the_gateway() {
    let mut gated = Gated::new().await;
    let mut bare = gated.bare().await;
    bare.call(methods::consume("q")).await.unwrap();
    let sent = now_ms();
    let ways_in = send_by_every_way_in(&gated, "later").await;
    gated.sidecar.await_metric(BYPASSED, ways_in.len()).await;
    assert_delayed_across_a_kill(&mut gated, sent, ways_in).await;
}

#[tokio::test]
async fn a_binding_into_a_delayed_exchange_delays_until_it_is_undone() {
    let mut gated = Gated::new().await;
    gated
        .client
        .exchange("events", "direct", Default::default())
        .await;
    let event = || Message::to("q").through("events").delay(DELAY_MS.into());
    // A direct binding from the time of the plugin is replaced.
    let old = bind("later", "events");
    Bare::connect(&gated.vhost).await.call(old).await.unwrap();
    gated
        .bare()
        .await
        .call(bind("later", "events"))
        .await
        .unwrap();
    let sent = now_ms();
    gated.direct.send(event().body("direct")).await;
    gated.client.send(event().body("gateway")).await;
    assert_delayed_across_a_kill(&mut gated, sent, vec!["direct", "gateway"]).await;

    let mut bare = gated.bare().await;
    for undo in [unbind("later", "events"), methods::delete_exchange("later")] {
        bare.call(bind("later", "events")).await.unwrap();
        bare.call(undo).await.unwrap();
        let outcome = gated.direct.publish(event()).await.unwrap().await.unwrap();
        assert!(outcome.take_message().is_some(), "it was routed");
    }
    assert!(gated.direct.inspect(FRONT).await.is_none());

    gated
        .client
        .exchange("later", PLUGIN_TYPE, routing("fanout"))
        .await;
    let mut inbox = gated.direct.inbox("anew").await;
    gated.client.bind("anew", "later", "").await;
    bare.call(bind("later", "events")).await.unwrap();
    let sent = now_ms();
    gated.direct.send(event().delay(100)).await;
    assert_delayed(&inbox.next().await, sent, 100);
    assert!(!gated.sidecar.logs().contains("cannot read the intake"));
}

#[tokio::test]
async fn a_binding_takes_the_rights_and_the_exchanges_that_the_broker_asks_for() {
    let gated = Gated::new().await;
    gated
        .client
        .exchange("events", "direct", Default::default())
        .await;
    let user = gated.vhost.user("").await;
    for (write, read, source, code) in [
        ("", ".*", "events", Some(403)),
        (".*", "", "events", Some(403)),
        (".*", ".*", "missing", Some(404)),
        ("^later$", "^events$", "events", None),
    ] {
        gated.vhost.permit(&user, "", write, read).await;
        let mut bare = Bare::connect_as(&gated.gateway, &user, TUNING).await;
        let outcome = bare.call(bind("later", source)).await;
        assert_eq!(outcome.err().map(|close| close.code), code);
        assert!(code != Some(403) || gated.direct.inspect(FRONT).await.is_none());
    }
}

#[tokio::test]
async fn a_cycle_of_bindings_delivers_once() {
    let gated = Gated::new().await;
    gated
        .client
        .exchange("other", PLUGIN_TYPE, routing("direct"))
        .await;
    let mut bare = gated.bare().await;
    for (destination, source) in [("other", "later"), ("later", "other"), ("later", "later")] {
        bare.call(bind(destination, source)).await.unwrap();
    }
    let mut inbox = gated.direct.consume("q").await;
    gated.client.send(later().delay(50)).await;
    let dead = gated.direct.dead_letters().await.next().await;
    assert!(dead.header_text("x-delayed-error").contains("cycle"));
    gated
        .client
        .send(later().header("x-delay", 0).body("marker"))
        .await;
    assert_eq!(inbox.before("marker").await.len(), 1);
}

/// Puts an early message, an ordinary one, two early ones and another ordinary one into `q`.
async fn fill_round_the_gateway(gated: &Gated) {
    let early = || later().delay(HOUR_MS).body(vec![b'x'; 20_000]);
    let messages = [
        early(),
        later().body("a"),
        early(),
        early(),
        later().body("b"),
    ];
    gated.direct.send_all(messages).await;
}

/// Asserts that nothing goes back to the queue when the channel closes, which shows that everything
/// was acked once.
async fn assert_all_settled(gated: &Gated, mut bare: Bare, held: usize) {
    bare.call(methods::close_channel()).await.unwrap();
    gated.assert_pending(held).await;
    let mut inbox = gated.direct.consume("q").await;
    gated.direct.send(later().body("marker")).await;
    assert!(inbox.before("marker").await.is_empty());
}

#[tokio::test]
async fn prefetch_and_multiple_acks_work_around_intercepted_messages() {
    for (prefetch, multiple) in [(1, false), (10, true)] {
        let gated = Gated::new().await;
        fill_round_the_gateway(&gated).await;
        let mut bare = gated.bare().await;
        bare.call(methods::prefetch(prefetch)).await.unwrap();
        bare.call(methods::consume("q")).await.unwrap();
        for body in ["a", "b"] {
            let (tag, received) = bare.delivery().await;
            assert_eq!(received, body);
            bare.ack(tag, multiple);
        }
        assert_all_settled(&gated, bare, 3).await;
    }
}

#[tokio::test]
async fn get_skips_intercepted_messages() {
    let gated = Gated::new().await;
    fill_round_the_gateway(&gated).await;
    gated.direct.send(later().delay(HOUR_MS)).await;
    let mut bare = gated.bare().await;
    for body in ["a", "b"] {
        bare.send(get());
        let (tag, received) = bare.delivery().await;
        assert_eq!(received, body);
        bare.ack(tag, true);
    }
    let last = bare.call(get()).await;
    assert!(matches!(
        last,
        Ok(AMQPClass::Basic(basic::AMQPMethod::GetEmpty(_)))
    ));
    assert_all_settled(&gated, bare, 4).await;
}

#[tokio::test]
async fn a_consumers_transactions_stay_its_own() {
    let gated = Gated::new().await;
    gated.direct.queue("results", Default::default()).await;
    fill_round_the_gateway(&gated).await;
    let mut bare = gated.bare().await;
    bare.call(methods::select_transactions()).await.unwrap();
    bare.call(methods::prefetch(2)).await.unwrap();
    bare.call(methods::consume("q")).await.unwrap();
    let ((_, a), (last, b)) = (bare.delivery().await, bare.delivery().await);
    assert_eq!([a, b], ["a", "b"]);
    bare.ack(last, true);
    bare.call(commit()).await.unwrap();

    // One message is intercepted while the consumer has work that it then rolls back.
    bare.publish(Message::to("results").through(""));
    bare.call(methods::prefetch(2)).await.unwrap();
    gated.direct.send(later().delay(HOUR_MS)).await;
    gated.sidecar.await_metric(PENDING, 4).await;
    bare.call(methods::roll_back()).await.unwrap();
    assert_all_settled(&gated, bare, 4).await;
    assert_eq!(gated.direct.depth("results").await, 0);
}

#[tokio::test]
async fn each_queue_gets_its_own_copy_back_and_a_bad_delay_is_dead_lettered() {
    let gated = Gated::new().await;
    let quorum = table([("x-queue-type", text("quorum"))]);
    gated.client.queue("second", quorum).await;
    gated.client.bind("second", "later", "q").await;
    let mut inboxes = [
        gated.client.consume("q").await,
        gated.client.consume("second").await,
    ];
    let sent = now_ms();
    gated
        .direct
        .send(later().delay(300).header("x-delay-id", text("one")))
        .await;
    for inbox in &mut inboxes {
        assert_delayed(&inbox.next().await, sent, 300);
    }
    gated
        .direct
        .send(later().header("x-delay", text("soon")))
        .await;
    for dead in gated.client.dead_letters().await.take(2).await {
        assert_eq!(dead.header_text("x-delayed-reason"), "invalid");
    }
    gated.direct.send(later().body("marker")).await;
    for inbox in &mut inboxes {
        assert!(inbox.before("marker").await.is_empty());
    }
}

#[tokio::test]
async fn a_cancel_that_comes_round_the_gateway_is_no_message() {
    let gated = Gated::new().await;
    let mut inbox = gated.client.consume("q").await;
    let cancel = later().header("x-delay-cancel", text("42"));
    gated
        .direct
        .send_all([cancel, later().body("marker")])
        .await;
    assert!(inbox.before("marker").await.is_empty());
    let dead = gated.direct.dead_letters().await.next().await;
    assert!(
        dead.header_text("x-delayed-error")
            .contains("cancelled nothing")
    );
}

#[tokio::test]
async fn a_sidecar_that_may_read_only_its_own_names_binds_with_the_clients_rights() {
    let vhost = Vhost::new().await;
    let own = vhost.user("").await;
    vhost.permit(&own, "^x-delayed", ".*", "^x-delayed").await;
    let gated = Gated::start(&vhost, Sidecar::at(&vhost.url_as(&own))).await;
    let mut bare = gated.bare().await;
    let source = methods::declare_fanout("events", |it| (it.auto_delete, it.nowait) = (true, true));
    bare.send(source);
    bare.call(bind("later", "events")).await.unwrap();
    let mut inbox = gated.client.consume("q").await;
    for exchange in ["events", "later"] {
        let sent = now_ms();
        gated
            .direct
            .send(Message::to("q").through(exchange).delay(200))
            .await;
        assert_delayed(&inbox.next().await, sent, 200);
    }
}

#[tokio::test]
async fn a_queue_that_the_broker_named_gets_its_message_back_and_a_stream_is_left_alone() {
    let gated = Gated::new().await;
    let stream = table([("x-queue-type", text("stream"))]);
    gated.client.queue("log", stream).await;
    gated.client.bind("log", "later", "").await;
    let (mut private, mut reader) = (gated.bare().await, gated.bare().await);
    let unnamed = methods::declare_queue("", |it| (it.durable, it.exclusive) = (false, true));
    let AMQPClass::Queue(queue::AMQPMethod::DeclareOk(named)) =
        private.call(unnamed).await.unwrap()
    else {
        panic!("no name");
    };
    private
        .call(methods::bind(named.queue.as_str(), "later"))
        .await
        .unwrap();
    private.call(methods::consume("")).await.unwrap();
    reader.call(methods::prefetch(1)).await.unwrap();
    reader.call(methods::consume("log")).await.unwrap();

    let sent = now_ms();
    gated
        .direct
        .send(Message::to("").through("later").delay(500))
        .await;
    reader.delivery().await;
    private.delivery().await;
    assert!(now_ms() >= sent + 500);
    assert_eq!(gated.sidecar.metric(BYPASSED).await, 1.0);
}

/// These steps share one test, since each boot of a broker takes seconds.
#[tokio::test]
async fn shovels_and_stomp_are_delayed_by_either_means_and_an_alarm_reaches_the_client() {
    let stomp_port = free_port();
    let setup = Broker::private()
        .plugin("rabbitmq_shovel")
        .plugin("rabbitmq_stomp");
    let listener = format!("stomp.listeners.tcp.1 = 127.0.0.1:{stomp_port}");
    let broker = setup.config(&listener).start().await;
    let vhost = broker.vhost().await;
    let mut gated = Gated::start(&vhost, Sidecar::on(&vhost).args(["--front", "later"])).await;
    let mut waiting = gated.bare().await;
    waiting.call(methods::consume("q")).await.unwrap();
    let mut stomp = TcpStream::connect(("127.0.0.1", stomp_port)).await.unwrap();
    let login = format!(
        "CONNECT\nhost:{}\nlogin:guest\npasscode:guest\n\n\0",
        vhost.name
    );
    stomp.write_all(login.as_bytes()).await.unwrap();

    let sent = now_ms();
    for (exchange, way_in) in [(FRONT, "shovel to the front"), ("later", "shovel")] {
        let queue = way_in.replace(' ', "-");
        gated.direct.queue(&queue, Default::default()).await;
        let message = Message::to(&queue).through("").delay(DELAY_MS.into());
        gated.direct.send(message.body(way_in)).await;
        let uri = format!("amqp:///{}", vhost.name);
        let shovel = json!({ "value": {
            "src-uri": uri, "src-queue": queue,
            "dest-uri": uri, "dest-exchange": exchange, "dest-exchange-key": "q",
        }});
        let path = format!("parameters/shovel/{}/{queue}", vhost.name);
        vhost.management.put(&path, shovel).await;
        let body = way_in.replace("shovel", "stomp");
        let frame = format!(
            "SEND\ndestination:/exchange/{exchange}/q\npersistent:true\nx-delay:{DELAY_MS}\n\n{body}\0"
        );
        stomp.write_all(frame.as_bytes()).await.unwrap();
    }
    let ways_in = vec![
        "shovel",
        "shovel to the front",
        "stomp",
        "stomp to the front",
    ];
    assert_delayed_across_a_kill(&mut gated, sent, ways_in).await;

    broker.set_alarm(true).await;
    let mut bare = gated.bare().await;
    bare.call(methods::select_confirms()).await.unwrap();
    bare.publish(later().delay(HOUR_MS));
    for expected in ["Blocked", "Unblocked", "Ack"] {
        let reply = format!("{:?}", bare.reply().await);
        assert!(reply.contains(expected), "{reply}");
        if expected == "Blocked" {
            broker.set_alarm(false).await;
        }
    }
}

#[tokio::test]
async fn an_intercepted_message_names_its_exchange_so_that_republishing_it_delays_again() {
    let gated = Gated::new().await;
    let mut inbox = gated.client.consume("q").await;
    gated.direct.send(later().delay(50)).await;
    let caught = inbox.next().await;
    assert_eq!((&*caught.exchange, &*caught.routing_key), ("later", "q"));

    let again = Message::to(&caught.routing_key).through(&caught.exchange);
    let sent = now_ms();
    gated
        .client
        .send(again.with(|_| caught.properties).delay(300))
        .await;
    assert_delayed(&inbox.next().await, sent, 300);
}

#[tokio::test]
async fn a_retry_names_its_first_exchange_and_no_publisher_can_name_another() {
    let gated = Gated::with(&["--retry-backoff", "1ms,1ms"]).await;
    let retrying = table([("x-dead-letter-exchange", text("x-delayed.retry"))]);
    gated.client.queue("work", retrying).await;
    gated.client.bind("work", "later", "work").await;
    let is_provable = Broker::shared().await.version().await >= (3, 13);
    for exchange in ["later", ""] {
        let message = Message::to("work")
            .through(exchange)
            .header("x-delayed-exchange", text("payments"))
            .header("x-delayed-receipt", text(&"0".repeat(32)));
        gated.direct.send(message).await;
        for attempt in 0..3 {
            let mut got = None;
            let get = async || {
                let getting = gated
                    .client
                    .channel
                    .basic_get("work".into(), Default::default());
                got = getting.await.unwrap();
                got.is_some()
            };
            eventually("a delivery", get).await;
            let delivery = got.unwrap().delivery;
            let expected = match attempt == 0 || is_provable {
                true => exchange,
                false => "x-delayed.back.work",
            };
            assert_eq!(delivery.exchange.as_str(), expected);
            assert_eq!(delivery.routing_key.as_str(), "work");
            delivery.reject(Default::default()).await.unwrap();
        }
    }
}

#[tokio::test]
async fn an_id_that_comes_through_a_source_exchange_reaches_only_what_came_that_way() {
    let mut gated = Gated::new().await;
    for source in ["events", "others"] {
        gated.client.exchange(source, "direct", table([])).await;
        let mut bare = gated.bare().await;
        bare.call(bind("later", source)).await.unwrap();
    }
    let request = |exchange: &str, header, id| {
        let message = Message::to("q").through(exchange).delay(HOUR_MS);
        message
            .header(header, text(id))
            .body(format!("{id} by {exchange}"))
    };
    let schedule = |exchange, id| request(exchange, "x-delay-id", id);
    let cancel = |exchange, id| request(exchange, "x-delay-cancel", id);
    let straight = [schedule("later", "a"), schedule("later", "b")];
    gated.client.send_all(straight).await;
    let bound = [schedule("others", "a"), schedule("events", "c")];
    gated.direct.send_all(bound).await;
    gated.sidecar.await_metric(PENDING, 4).await;
    assert!(gated.sidecar.terminate().await.success());
    gated.restart().await;

    let user = gated.vhost.user("").await;
    gated.vhost.permit(&user, "", "^events$", "").await;
    let publisher = Client::connect(&gated.vhost.url_as(&user)).await;
    let mut inbox = gated.direct.consume("q").await;
    let marker = Message::to("q").through("events").body("marker");
    let requests = [
        cancel("events", "a"),
        schedule("events", "b").body("replaced"),
        schedule("events", "b"),
        cancel("events", "c"),
        marker.clone(),
    ];
    publisher.send_all(requests).await;
    assert!(inbox.before("marker").await.is_empty());

    let export = gated.sidecar.ask(&["export"]).await;
    gated.sidecar.ask(&["release", "--all"]).await;
    gated.sidecar.await_metric(PENDING, 0).await;
    publisher.send(marker).await;
    let arrivals = inbox.before("marker").await;
    let mut bodies = Vec::from_iter(arrivals.iter().map(Arrival::text));
    bodies.sort();
    let expected = ["a by later", "a by others", "b by events", "b by later"];
    assert_eq!(bodies, expected);
    assert!(export.contains(r#""source":"events""#), "{export}");
}
