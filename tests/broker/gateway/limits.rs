//! Past a limit, a client gets an error or has to wait.

use amq_protocol::protocol::connection::AMQPMethod::{Blocked, Unblocked};
use amq_protocol::protocol::{AMQPClass, basic};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use xdelay::amqp::{FrameKind, PROTOCOL_HEADER, put_frame};

use super::bare_client::{TUNING, commit};
use super::*;

#[tokio::test]
async fn a_message_or_a_transaction_past_its_limit_closes_the_channel() {
    let gated = Gated::with(&[
        "--gateway-max-message-bytes=100kB",
        "--gateway-max-transaction-bytes=250kB",
    ])
    .await;
    let mut bare = gated.bare().await;
    let large = |bytes| later().delay(HOUR_MS).body(vec![0; bytes]);
    let wordy = large(0).header("note", text(&"x".repeat(7_900)));
    for (message, words) in [(large(100_001), "message-bytes"), (wordy, "frame_max")] {
        let close = bare.refusal_of(message).await;
        assert!(close.code == 406 && close.text.contains(words), "{close}");
    }
    for (count, outcome) in [(2, Ok(())), (2, Ok(())), (3, Err(406)), (2, Ok(()))] {
        bare.call(methods::select_transactions()).await.unwrap();
        (0..count).for_each(|_| bare.publish(large(100_000)));
        let committed = bare.call(commit()).await;
        assert_eq!(committed.map(drop).map_err(|it| it.code), outcome);
    }
    gated.assert_pending(6).await;
    gated.client.send(later().body(vec![0; 1_000_000])).await;
}

#[tokio::test]
async fn a_client_that_breaks_the_protocol_is_told_and_loses_nothing_ahead_of_it() {
    let gated = Gated::new().await;
    type Breach = fn(&mut Bare);
    let breaches: [(Breach, u16); 3] = [
        (
            |it| {
                put_frame(&mut it.unsent, FrameKind::Body, 1, |out| {
                    out.extend([0; 9000])
                })
            },
            501,
        ),
        (
            |it| put_frame(&mut it.unsent, FrameKind::Body, 1, |out| out.push(0)),
            505,
        ),
        (|it| it.unsent.extend(b"GET / HTTP/1.1\r\n\r\n"), 501),
    ];
    for (breach, code) in breaches {
        let mut bare = gated.bare().await;
        bare.publish(later().delay(HOUR_MS));
        breach(&mut bare);
        assert_eq!(bare.reply().await.unwrap_err().code, code);
        bare.send_on(0, methods::connection_closed());
        assert_eq!(bare.any_frame().await, None);
    }
    gated.assert_pending(3).await;

    let address = ("127.0.0.1", gated.gateway.port);
    let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
    socket.write_all(b"AMQP\x03\x01\0\0").await.unwrap();
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).await.unwrap();
    assert_eq!(answer, PROTOCOL_HEADER);
}

#[tokio::test]
async fn a_client_that_cannot_be_served_hears_why() {
    let vhost = Vhost::new().await;
    let proxy = Proxy::to(vhost.port).await;
    let limits = [
        "--gateway-max-connections=2",
        "--gateway-handshake-timeout=3s",
    ];
    let gated = Gated::start(&vhost, Sidecar::on(&vhost.via(proxy.port)).args(limits)).await;
    let refusal = async || {
        let mut bare = Bare::dial(gated.gateway.port).await;
        bare.log_in(&User::guest());
        bare.reply().await.unwrap_err()
    };
    let mut silent = Bare::dial(gated.gateway.port).await;
    assert!(refusal().await.text.contains("--gateway-max-connections"));
    assert!(silent.reply().await.unwrap_err().text.contains("handshake"));
    drop(silent);
    proxy.refuse();
    let unreachable = async || refusal().await.text.contains("cannot reach the broker");
    eventually("word of the broker", unreachable).await;
}

/// Fills the store. Cancelling the id `ballast` frees the space again.
async fn with_a_full_store() -> Gated {
    let gated = Gated::with(&["--max-store-bytes=1MB", "--gateway-max-connections=4"]).await;
    let ballast = later().delay(HOUR_MS).header("x-delay-id", text("ballast"));
    gated.client.send(ballast.body(vec![0; 1_100_000])).await;
    let full = async || {
        gated
            .client
            .send(later().header("x-delay-cancel", text("none")))
            .await;
        gated.sidecar.metric("xdelay_store_full").await == 1.0
    };
    eventually("the store to be full", full).await;
    gated
}

#[tokio::test]
async fn a_client_that_dies_while_it_waits_for_the_store_consumes_no_more() {
    let gated = with_a_full_store().await;
    let mut bare = gated.bare().await;
    bare.call(bare_client::consume_without_acks())
        .await
        .unwrap();
    bare.publish(later().delay(HOUR_MS));
    let blocked = bare.reply().await;
    assert!(matches!(blocked, Ok(AMQPClass::Connection(Blocked(_)))));
    drop(bare);
    let stays = async || {
        gated.direct.send(later()).await;
        gated.direct.inspect("q").await.unwrap().consumer_count() == 0
    };
    eventually("the consumer to be cancelled", stays).await;

    let free_space = later().header("x-delay-cancel", text("ballast"));
    gated.client.send(free_space).await;
    gated.sidecar.await_metric("xdelay_accepted_total", 2).await;
}

#[tokio::test]
async fn a_full_store_blocks_publishers_until_there_is_space_and_lets_others_work() {
    let gated = with_a_full_store().await;
    let mut tuning = TUNING;
    tuning.heartbeat = 1;
    let mut bare = Bare::connect_as(&gated.gateway, &User::guest(), tuning).await;
    bare.call(methods::select_confirms()).await.unwrap();
    bare.publish(later().delay(HOUR_MS));
    assert!(matches!(
        bare.reply().await,
        Ok(AMQPClass::Connection(Blocked(_)))
    ));
    gated
        .sidecar
        .await_metric("xdelay_gateway_blocked_connections", 1)
        .await;
    let mut inbox = gated.client.consume("q").await;
    gated.client.send(later()).await;
    inbox.next().await;
    // The wait is longer than the broker's heartbeat timeout.
    sleep_until_ms(now_ms() + 3_500).await;

    gated
        .client
        .send(later().header("x-delay-cancel", text("ballast")))
        .await;
    assert!(matches!(
        bare.reply().await,
        Ok(AMQPClass::Connection(Unblocked(_)))
    ));
    assert!(matches!(
        bare.reply().await,
        Ok(AMQPClass::Basic(basic::AMQPMethod::Ack(_)))
    ));
    gated.assert_pending(1).await;
}

#[tokio::test]
async fn a_consumer_that_does_not_read_leaves_its_messages_with_the_broker() {
    const COUNT: usize = 100;
    let gated = Gated::new().await;
    let message = later().body(vec![b'x'; 1 << 20]);
    gated.direct.send_all(vec![message; COUNT]).await;
    let resident = async || gated.sidecar.metric("process_resident_memory_bytes").await;
    let before = resident().await;
    let mut bare = gated.bare().await;
    bare.call(methods::consume("q")).await.unwrap();
    sleep_until_ms(now_ms() + 1_500).await;
    assert!(resident().await - before < 20e6);

    // The broker's answer about this publish comes behind deliveries that nobody reads.
    bare.publish(later().delay(HOUR_MS));
    bare.flush().await;
    gated.sidecar.await_metric(PENDING, 1).await;
    for _ in 0..COUNT {
        assert_eq!(bare.delivery().await.1.len(), 1 << 20);
    }
}

#[tokio::test]
async fn clients_that_hung_up_at_a_full_store_give_their_seats_to_new_ones() {
    let gated = with_a_full_store().await;
    let admitted = async || {
        let mut admitted = None;
        eventually("a seat", async || {
            let mut bare = Bare::dial(gated.gateway.port).await;
            let opened = bare.open(&gated.gateway, &User::guest(), TUNING).await;
            admitted = opened.ok().map(|_| bare);
            admitted.is_some()
        })
        .await;
        let mut bare = admitted.unwrap();
        bare.call(methods::open_channel()).await.unwrap();
        bare
    };
    // The gateway does not read as far as the end of a large message, and has to notice otherwise.
    for bytes in [[400_000; 3], [10; 3], [10; 3]].concat() {
        let mut bare = admitted().await;
        bare.publish(later().delay(HOUR_MS).body(vec![0; bytes]));
        let blocked = bare.reply().await;
        assert!(matches!(blocked, Ok(AMQPClass::Connection(Blocked(_)))));
    }
    let mut consumer = admitted().await;
    consumer.call(methods::consume("q")).await.unwrap();
    gated.direct.send(later().body("served")).await;
    assert_eq!(consumer.delivery().await.1, "served");
    let dropped = r#"xdelay_gateway_refusals_total{code="506"}"#;
    gated.sidecar.await_metric(dropped, 7).await;

    // Two clients have kept their connection slots, and lose nothing.
    let free_space = later().header("x-delay-cancel", text("ballast"));
    gated.client.send(free_space).await;
    gated.sidecar.await_metric("xdelay_accepted_total", 3).await;
}

#[tokio::test]
async fn a_full_store_takes_a_transaction_of_cancels() {
    let gated = with_a_full_store().await;
    let mut bare = gated.bare().await;
    bare.call(methods::select_transactions()).await.unwrap();
    bare.publish(later().delay(HOUR_MS));
    bare.call(methods::roll_back()).await.unwrap();
    bare.publish(later().header("x-delay-cancel", text("ballast")));
    let reply = bare.call(commit()).await;
    assert!(matches!(reply, Ok(AMQPClass::Tx(_))), "{reply:?}");
    gated.assert_pending(0).await;
}
