//! These tests check that all but delayed messages pass as if the gateway were not there.

use amq_protocol::protocol::{AMQPClass, channel, connection};
use futures_util::FutureExt;
use xdelay::amqp::{FrameKind, HEARTBEAT, Publish, put_body, put_frame, put_header};

use super::bare_client::{TUNING, commit};
use super::*;

#[tokio::test]
async fn the_brokers_own_answers_come_through() {
    let gated = Gated::new().await;
    let flow = |active| AMQPClass::Channel(channel::AMQPMethod::Flow(channel::Flow { active }));
    let secret = connection::AMQPMethod::UpdateSecret(connection::UpdateSecret {
        new_secret: "guest".into(),
        reason: "routine".into(),
    });
    let mut transcripts = Vec::new();
    for vhost in [&gated.vhost, &gated.gateway] {
        let mut bare = Bare::connect(vhost).await;
        let mut transcript = Vec::new();
        for (channel, method) in [
            (1, flow(true)),
            (0, AMQPClass::Connection(secret.clone())),
            (1, methods::consume("missing")),
            (1, commit()),
            (TUNING.channel_max, methods::open_channel()),
            (TUNING.channel_max, methods::close_channel()),
            (1, flow(false)),
        ] {
            bare.send_on(channel, method);
            transcript.push(bare.reply().await);
        }
        transcripts.push(transcript);
    }
    assert_eq!(transcripts[0], transcripts[1]);
}

#[tokio::test]
async fn messages_pass_both_ways_in_frames_of_any_size() {
    let gated = Gated::new().await;
    for frame_max in [8192, 50_000, 131_072] {
        let tuning = connection::TuneOk {
            frame_max,
            ..TUNING
        };
        let mut bare = Bare::connect_as(&gated.gateway, &User::guest(), tuning).await;
        bare.call(methods::consume("q")).await.unwrap();
        for size in [0, 1, frame_max - 8, frame_max - 7, 3_000_000] {
            let body = "x".repeat(size as usize);
            bare.publish(later().body(body.clone()));
            let (tag, received) = bare.delivery().await;
            assert!(received == body);
            bare.ack(tag, false);
        }
        bare.call(methods::close_channel()).await.unwrap();
    }
}

#[tokio::test]
async fn held_publishes_count_as_signs_of_life_and_silence_does_not() {
    let gated = Gated::new().await;
    let tuning = connection::TuneOk {
        heartbeat: 1,
        ..TUNING
    };
    let mut bare = Bare::connect_as(&gated.gateway, &User::guest(), tuning).await;
    bare.call(methods::select_confirms()).await.unwrap();
    let end = now_ms() + 3_500;
    while now_ms() < end {
        bare.publish(later().delay(HOUR_MS));
        bare.reply().await.unwrap();
        sleep_until_ms(now_ms() + 100).await;
    }
    let mut heartbeats = 0;
    while let Some(frame) = bare.any_frame().await {
        assert_eq!(frame.kind, FrameKind::Heartbeat);
        heartbeats += 1;
    }
    assert!(heartbeats > 0);
}

#[tokio::test]
async fn frames_out_of_order_get_the_brokers_code() {
    fn announce(out: &mut Vec<u8>) {
        let publish = Publish {
            exchange: b"later",
            routing_key: b"q",
            mandatory: false,
            immediate: false,
            ticket: 0,
        };
        publish.put(out, 1);
    }
    /// Returns the encoded properties of a message with an `x-delay` of 100.
    const DELAYED: &[u8] = b"\x20\0\0\0\0\x0a\x07x-delayb\x64";
    let breaches: [fn(&mut Vec<u8>); 8] = [
        |out| put_header(out, 1, DELAYED, 0),
        |out| put_body(out, 1, b"x"),
        |out| put_body(out, 0, b"x"),
        |out| put_frame(out, FrameKind::Heartbeat, 1, |_| ()),
        announce,
        |out| {
            announce(out);
            put_body(out, 1, b"x");
        },
        |out| {
            announce(out);
            put_header(out, 1, DELAYED, 1);
            put_body(out, 1, b"too long");
        },
        |out| {
            announce(out);
            let other_class = [&[0, 50][..], &[0; 10], DELAYED].concat();
            put_frame(out, FrameKind::Header, 1, |out| out.extend(other_class));
        },
    ];
    let gated = Gated::new().await;
    let has_frame_error = Broker::shared().await.version().await >= (4, 3);
    for (index, breach) in breaches.iter().enumerate() {
        // From RabbitMQ 4.3, the broker has another code for a body that is too long.
        let brokers = if has_frame_error && index == 6 {
            501
        } else {
            505
        };
        for (vhost, code) in [(&gated.vhost, brokers), (&gated.gateway, 505)] {
            let mut bare = Bare::connect(vhost).await;
            breach(&mut bare.unsent);
            let close = bare.call(methods::prefetch(1)).await.unwrap_err();
            assert_eq!(close.code, code, "breach {index}: {close}");
        }
    }
}

#[tokio::test]
async fn a_client_may_write_after_close_ok_until_it_hangs_up() {
    let gated = Gated::new().await;
    let mut bare = gated.bare().await;
    bare.send_on(0, methods::close_connection());
    bare.reply().await.unwrap();
    // The sockets' buffers cannot take this much, so the gateway has to read it.
    bare.unsent = HEARTBEAT.repeat(4 << 20);
    bare.flush().await;
    assert_eq!(bare.any_frame().now_or_never(), None);
    drop(bare);
    gated
        .sidecar
        .await_metric("xdelay_gateway_connections", 1)
        .await;
}
