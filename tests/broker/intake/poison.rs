//! These tests cover messages that make the broker close the connection of any AMQP 0-9-1 consumer.

use lapin::types::{AMQPValue, DecimalValue};

use crate::support::{Broker, DEAD_LETTERS, INTAKE, Message, Poison, Rig, eventually};

const UNREADABLE: &str = r#"xdelay_dead_lettered_total{reason="unreadable"}"#;

async fn kinds() -> &'static [Poison] {
    Poison::kinds(Broker::shared().await).await
}

fn numbered(numbers: std::ops::Range<usize>) -> impl Iterator<Item = Message> {
    numbers.map(|number| Message::to("q").number(number))
}

#[tokio::test]
async fn each_kind_becomes_a_whole_dead_letter_from_every_queue() {
    let mut rig = Rig::with(&["--front", "orders"]).await;
    let suffixes = ["", ".to.orders", ".retry", ".expired", ".held"];
    let mut bodies = Vec::new();
    for queue in suffixes.map(|suffix| format!("{INTAKE}{suffix}")) {
        for kind in kinds().await {
            let body = format!("{kind:?} in {queue}");
            kind.send(&rig.vhost, &queue, &body).await;
            bodies.push(body);
        }
    }
    rig.sidecar.await_metric(UNREADABLE, bodies.len()).await;
    rig.assert_idle().await;
    let counted = async || rig.sidecar.ask_json(&["status"]).await["dead_letters"] == bodies.len();
    eventually("status to count them", counted).await;
    let findings = super::doctor(&rig.vhost, &rig.sidecar).await;
    assert!(findings.contains(&format!("{DEAD_LETTERS}: {}", bodies.len())));
    let listing = rig.sidecar.ask_json(&["dead", "list"]).await;
    let first = &listing["messages"][0];
    assert_eq!(first["reason"], "unreadable");
    assert!(first["obstacle"].as_str().unwrap().contains("by hand"));

    let letters = rig.client.dead_letters().await.take(bodies.len()).await;
    for body in bodies {
        let letter = letters.iter().find(|it| it.body.ends_with(body.as_bytes()));
        let letter = letter.expect(&body);
        assert!(body.ends_with(letter.header_text("x-delayed-exchange")));
        let has = |part: &[u8]| letter.body.windows(part.len()).any(|it| it == part);
        assert!(has(&[7; 16]) || has(&[b'x'; 300]), "{body}");
    }
}

#[tokio::test]
async fn a_backlog_around_them_arrives_once_and_in_order() {
    let mut rig = Rig::new().await;
    assert!(rig.sidecar.terminate().await.success());
    let kinds = kinds().await;
    let mut sent = 0;
    for (count, kind) in [700, 1, 2500].into_iter().zip(kinds.iter().cycle()) {
        rig.client.send_all(numbered(sent..sent + count)).await;
        kind.send(&rig.vhost, INTAKE, "poison").await;
        sent += count;
    }
    rig.client.send_all(numbered(sent..sent + 300)).await;
    rig.sidecar.respawn();
    let numbers = rig.inbox.numbers(sent + 300).await;
    assert_eq!(numbers, Vec::from_iter(0..sent + 300));
    rig.assert_idle().await;
    assert_eq!(rig.sidecar.metric(UNREADABLE).await, 3.0);
}

#[tokio::test]
async fn a_message_that_only_0_9_1_can_carry_does_not_hide_one_that_only_1_0_can() {
    let mut rig = Rig::new().await;
    assert!(rig.sidecar.terminate().await.success());
    let price = AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 1 });
    for first in [0, 5] {
        kinds().await[0].send(&rig.vhost, INTAKE, "poison").await;
        let priced = numbered(first..first + 5).map(|it| it.header("price", price.clone()));
        rig.client.send_all(priced).await;
    }
    rig.sidecar.respawn();
    let mut numbers = rig.inbox.numbers(10).await;
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(0..10));
    rig.sidecar.ready().await;
    rig.sidecar.await_metric(UNREADABLE, 2).await;
    rig.assert_idle().await;
}

#[tokio::test]
async fn one_among_the_dead_letters_stops_neither_a_list_nor_a_replay() {
    let mut rig = Rig::new().await;
    let kind = kinds().await[0];
    for (number, command) in [&["list"][..], &["replay", "--all"]]
        .into_iter()
        .enumerate()
    {
        let invalid = Message::to("q").header("x-delay-typo", 1);
        rig.client.send(invalid).await;
        let is_there = async || rig.client.depth(DEAD_LETTERS).await > 2 * number as u32;
        eventually("the dead letter", is_there).await;
        kind.send(&rig.vhost, DEAD_LETTERS, "poison").await;
        let ran = rig
            .sidecar
            .attempt(&[&["dead"], command].concat(), "")
            .await;
        let printed = ran.stdout + &ran.stderr;
        assert!(printed.contains("x-delay-typo"), "{printed}");
        let is_kept = async || rig.client.depth(DEAD_LETTERS).await == 2 * number as u32 + 2;
        eventually("all letters to be in their queue", is_kept).await;
    }
    rig.assert_idle().await;
}

#[tokio::test]
async fn one_in_the_settings_queue_does_not_stop_a_start() {
    let mut rig = Rig::new().await;
    assert!(rig.sidecar.terminate().await.success());
    for kind in kinds().await {
        kind.send(&rig.vhost, "x-delayed.settings", "poison").await;
    }
    rig.sidecar.restart().await;
    rig.assert_idle().await;
}
