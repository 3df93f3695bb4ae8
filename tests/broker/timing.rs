//! These tests check when messages arrive, and in which order.

use lapin::types::{AMQPValue, DecimalValue};

use crate::support::*;

#[tokio::test]
async fn pika_publishes_with_a_delay_and_receives_on_time() {
    let rig = Rig::new().await;
    let demo = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/python/demo.py");
    let printed = output_of(python().arg(demo).arg(rig.vhost.url())).await;
    let arrivals = printed.lines().filter(|line| line.starts_with("arrived"));
    assert_eq!(arrivals.count(), 5, "{printed}");
    rig.sidecar.await_metric("xdelay_released_total", 5).await;
}

#[tokio::test]
async fn a_long_delay_does_not_hold_up_a_short_one() {
    let mut rig = Rig::new().await;
    let far = (0..5_000).map(|n| Message::to("q").delay(HOUR_MS + n * 17_000));
    rig.schedule(far).await;
    let sent = now_ms();
    let short = Message::to("q").delay(500).body("short");
    rig.client.send(short).await;
    let arrival = rig.inbox.next().await;
    assert_eq!(arrival.text(), "short");
    assert!(arrival.at_ms() >= sent + 500);
    rig.await_pending(5_000).await;
}

#[tokio::test]
async fn hundreds_of_targets_that_fall_due_together_share_a_few_threads() {
    const TARGETS: usize = 200;
    let mut rig = Rig::new().await;
    let exchange = |n| format!("target.{n}");
    for name in (0..TARGETS).map(exchange) {
        rig.client
            .exchange(&name, "fanout", Default::default())
            .await;
        rig.client.bind("q", &name, "").await;
    }
    let threads = rig.sidecar.metric("process_threads").await;
    let due = now_ms() + 1000;
    let message = |n| Message::to("q").target(&exchange(n % TARGETS));
    rig.schedule((0..20 * TARGETS).map(|n| message(n).until(due)))
        .await;
    for _ in 0..20 * TARGETS {
        rig.inbox.next().await.assert_not_early();
    }
    assert!(rig.sidecar.metric("process_threads").await < threads + 16.0);
}

#[tokio::test]
async fn every_type_and_spelling_of_a_delay_means_the_same() {
    let mut rig = Rig::new().await;
    let decimal = DecimalValue {
        scale: 1,
        value: 14_995,
    };
    let bytes = AMQPValue::ByteArray(b"1500"[..].into());
    let numbers = [
        AMQPValue::ShortInt(1500),
        AMQPValue::ShortUInt(1500),
        AMQPValue::LongInt(1500),
        AMQPValue::LongUInt(1500),
        AMQPValue::LongLongInt(1500),
        AMQPValue::Float(1500.0),
        AMQPValue::Double(1499.2),
        AMQPValue::DecimalValue(decimal),
    ];
    let texts = ["1500", " 1500 ", "1500.0", "1.5e3", "1s 500ms", "PT1.5S"];
    let cases: Vec<_> = numbers
        .map(|n| (n, AMQPValue::LongInt(-1500)))
        .into_iter()
        .chain(texts.map(|spelling| (text(spelling), text("-1500"))))
        .chain([(bytes, AMQPValue::ByteArray(b"-1500"[..].into()))])
        .collect();

    let sent = now_ms();
    let message = |n: usize| Message::to("q").header("x-delay", cases[n].0.clone());
    let messages = (0..cases.len()).map(|n| message(n).number(n));
    rig.schedule(messages).await;
    let stored = now_ms() + 1;
    for (n, (given, negated)) in cases.iter().enumerate() {
        let arrival = rig.inbox.next().await;
        assert_eq!(arrival.number(), n);
        let counted_from = arrival.due_ms() - 1500;
        assert!((sent..=stored).contains(&counted_from), "{given:?}");
        arrival.assert_not_early();
        // RabbitMQ before 4.0 may change a byte array into a string, and back.
        if !matches!(given, AMQPValue::ByteArray(_)) {
            assert_eq!(arrival.header("x-delay"), Some(negated), "{given:?}");
        }
    }
}

#[tokio::test]
async fn delays_past_32_bits_are_held_and_do_not_wrap() {
    let mut rig = Rig::new().await;
    let mut delays = vec![AMQPValue::LongUInt(1 << 31), AMQPValue::LongUInt(u32::MAX)];
    for delay in [1 << 31, 1 << 32, 365 * 24 * HOUR_MS] {
        let as_text = text(&delay.to_string());
        delays.extend([delay.into(), (delay as f64).into(), as_text]);
    }
    let message = |delay: &AMQPValue| Message::to("q").header("x-delay", delay.clone());
    rig.schedule(delays.iter().map(message)).await;
    rig.assert_idle().await;
    rig.await_pending(delays.len()).await;
}

#[tokio::test]
async fn no_delay_a_negative_one_and_a_past_instant_mean_now() {
    let mut rig = Rig::new().await;
    let messages = [
        Message::to("q"),
        Message::to("q").delay(0),
        Message::to("q").delay(-HOUR_MS),
        Message::to("q").delay(i64::MIN),
        Message::to("q").header("x-delay", AMQPValue::Void),
        Message::to("q").header("x-delay", text("-3600000")),
        Message::to("q").delay(HOUR_MS).until(now_ms() - HOUR_MS),
    ];
    let count = messages.len();
    let numbered = messages.into_iter().zip(0..).map(|(m, n)| m.number(n));
    rig.client.send_all(numbered).await;
    assert_eq!(rig.inbox.numbers(count).await, Vec::from_iter(0..count));
}

#[tokio::test]
async fn every_form_of_an_instant_means_the_same() {
    let mut rig = Rig::new().await;
    let seconds = now_ms() / 1000 + 4;
    let instant = jiff::Timestamp::from_second(seconds).unwrap();
    let offset = instant.display_with_offset(jiff::tz::offset(-5));
    let forms = [
        text(&instant.to_string()),
        text(&offset.to_string()),
        text(&seconds.to_string()),
        text(&(seconds * 1000).to_string()),
        AMQPValue::Timestamp(seconds as u64),
        AMQPValue::LongLongInt(seconds),
        AMQPValue::LongLongInt(seconds * 1000),
        AMQPValue::Double(seconds as f64),
    ];
    let message = |form: &AMQPValue| Message::to("q").header("X-Delay-Until", form.clone());
    let messages = forms.iter().map(|form| message(form).delay(HOUR_MS));
    rig.schedule(messages).await;
    // An instant that has passed when the message is read counts as that moment.
    let latest = (seconds * 1000).max(now_ms() + 1);
    for arrival in rig.inbox.take(forms.len()).await {
        assert!((seconds * 1000..=latest).contains(&arrival.due_ms()));
        arrival.assert_not_early();
    }
}

#[tokio::test]
async fn messages_come_by_due_time_and_then_by_acceptance() {
    const COUNT: usize = 3_000;
    let mut rig = Rig::new().await;
    let mut random = fastrand::Rng::with_seed(7);
    let start = now_ms() + 1_500;
    let dues: Vec<_> = (0..COUNT).map(|_| start + 7 * random.i64(0..200)).collect();
    let messages = (0..COUNT).map(|n| Message::to("q").until(dues[n]).number(n));
    // On a slow machine a message could otherwise leave before an earlier one is stored.
    rig.sidecar.ask(&["pause"]).await;
    rig.schedule(messages).await;
    rig.sidecar.ask(&["resume"]).await;
    let arrivals = rig.inbox.take(COUNT).await;
    for arrival in &arrivals {
        assert!(arrival.at_ms() >= dues[arrival.number()], "{arrival:?}");
    }
    let order: Vec<_> = arrivals.iter().map(|a| (a.due_ms(), a.number())).collect();
    assert_eq!(order.windows(2).find(|pair| pair[0] >= pair[1]), None);
}

#[tokio::test]
async fn a_crowd_due_in_one_millisecond_keeps_its_order_while_more_come_in() {
    const CROWD: usize = 10_000;
    let mut rig = Rig::new().await;
    let due = now_ms() + 4_000;
    let crowd = (0..CROWD).map(|n| Message::to("q").until(due).number(n));
    rig.schedule(crowd).await;
    sleep_until_ms(due).await;
    let more = (0..1_000).map(|_| Message::to("q").delay(HOUR_MS));
    rig.schedule(more).await;
    assert!(rig.inbox.numbers(CROWD).await.into_iter().eq(0..CROWD));
    rig.await_pending(1_000).await;
}

#[tokio::test]
async fn a_delivered_message_can_be_published_again_with_its_old_headers() {
    let mut rig = Rig::new().await;
    let mut message = Message::to("q");
    let mut receipts = std::collections::HashSet::new();
    for _ in 0..10 {
        let sent = now_ms();
        rig.client.send(message.clone().delay(100)).await;
        let arrival = rig.inbox.next().await;
        assert!(arrival.at_ms() >= sent + 100 && arrival.due_ms() >= sent + 100);
        assert!(receipts.insert(arrival.header_text("x-delayed-receipt").to_owned()));
        message.properties = arrival.properties;
    }
    rig.schedule([message]).await;
    let stored = now_ms() + 1;
    let arrival = rig.inbox.next().await;
    assert!(arrival.due_ms() <= stored);
    assert_eq!(arrival.header("x-delay"), Some(&AMQPValue::LongInt(-100)));
}

#[tokio::test]
async fn the_release_rate_holds_for_each_target_apart() {
    let mut rig = Rig::with(&["--release-rate", "20"]).await;
    rig.fanout("other").await;
    let sent = now_ms();
    let limited = (0..2_000).map(|n| Message::to("q").number(n));
    rig.schedule(limited).await;
    let other = Message::to("").target("other").body("other");
    rig.client.send(other).await;

    let mut arrivals = rig.inbox.before("other").await;
    assert!(arrivals.len() < 1_900, "it waited in the other's line");
    arrivals.extend(rig.inbox.take(60).await);
    for (n, arrival) in arrivals.iter().enumerate() {
        assert_eq!(arrival.number(), n);
        // The first second's worth may come at once.
        let earliest = sent + (n as i64 - 20) * 50;
        assert!(arrival.at_ms() >= earliest, "message {n} beat the rate");
    }
}
