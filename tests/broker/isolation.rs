//! What goes wrong with one target's releases must not hold up or repeat another's.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::failing_targets::status_of;
use crate::support::*;

const STALLED: &str = "xdelay_release_stalled";

/// Declares a quorum queue with a fanout exchange of the same name.
async fn quorum_queue(client: &Client, name: &str) {
    client
        .queue(name, table([("x-queue-type", text("quorum"))]))
        .await;
    client.exchange(name, "fanout", Default::default()).await;
    client.bind(name, name, "").await;
}

/// Lets all the messages fall due at once.
async fn release_together(rig: &Rig, messages: impl IntoIterator<Item = Message>) {
    rig.sidecar.ask(&["pause"]).await;
    rig.schedule(messages).await;
    rig.sidecar.ask(&["resume"]).await;
}

#[tokio::test]
async fn a_queue_with_no_majority_is_named_and_holds_up_no_other_target() {
    let (mut rig, broker) = (Rig::new().await, Broker::shared().await);
    quorum_queue(&rig.client, "stuck").await;
    broker.take_majority(&rig.vhost.name, "stuck").await;
    // These messages use up the number of targets that get metric series of their own.
    let others = (0..200).map(|it| Message::to("").target(&it.to_string()).delay(HOUR_MS));
    rig.schedule(others).await;
    let stuck = |number| Message::to("key").target("stuck").number(number);
    release_together(&rig, (0..3000).map(stuck)).await;

    // This is more messages than the broker reads on a connection whose channel has no credit.
    rig.schedule((0..1000).map(|it| Message::to("q").number(it)))
        .await;
    assert_eq!(rig.inbox.numbers(1000).await, Vec::from_iter(0..1000));
    rig.sidecar
        .await_metric(&format!("{STALLED}{{exchange=\"stuck\"}}"), 1)
        .await;
    let status = status_of(&rig.sidecar, "stuck").await;
    let error = status["error"].as_str().unwrap();
    assert!(
        error.contains("no majority") && error.contains("\"key\""),
        "{status}"
    );
    let (url, token) = (rig.sidecar.url("/"), rig.sidecar.token());
    let page = request("GET", &url, Some(&format!("Bearer {token}")), None).await;
    assert!(page.unwrap().body.contains("no majority"));

    rig.client.delete_exchange("stuck").await;
    rig.assert_idle().await;
}

#[tokio::test]
async fn a_stalled_queue_holds_up_no_other_routing_key_and_gets_its_messages_in_order() {
    let (mut rig, broker) = (Rig::new().await, Broker::shared().await);
    quorum_queue(&rig.client, "stuck").await;
    let mut stuck = rig.client.consume("stuck").await;
    rig.schedule([Message::to("stuck").body("first")]).await;
    assert_eq!(stuck.next().await.text(), "first");
    broker.take_majority(&rig.vhost.name, "stuck").await;
    release_together(&rig, (0..3000).map(|it| Message::to("stuck").number(it))).await;
    rig.assert_idle().await;

    broker.restore_majority(&rig.vhost.name, "stuck").await;
    assert_eq!(stuck.numbers(3000).await, Vec::from_iter(0..3000));
    rig.await_pending(0).await;
    rig.sidecar.await_metric(STALLED, 0).await;
    rig.schedule([Message::to("stuck").body("marker")]).await;
    assert!(stuck.before("marker").await.is_empty());
}

#[tokio::test]
async fn releases_that_the_broker_never_confirms_are_sent_again() {
    let (rig, broker) = (Rig::new().await, Broker::shared().await);
    quorum_queue(&rig.client, "stuck").await;
    let mut stuck = rig.client.consume("stuck").await;
    rig.schedule([Message::to("stuck").body("first")]).await;
    assert_eq!(stuck.next().await.text(), "first");
    broker.take_majority(&rig.vhost.name, "stuck").await;
    let message = |number| Message::to("stuck").number(number).delay(1);
    release_together(&rig, (0..500).map(message)).await;
    rig.sidecar.await_metric(STALLED, 1).await;
    broker.suspend_unconfirmed_channels(&rig.vhost.name).await;
    broker.restore_majority(&rig.vhost.name, "stuck").await;

    stuck.each_at_least_once(500).await;
    rig.await_pending(0).await;
    rig.sidecar.await_metric(STALLED, 0).await;
    broker.resume_channels(&rig.vhost.name).await;
}

#[tokio::test]
async fn stalled_targets_give_their_memory_back_to_other_vhosts() {
    let (vhost, other) = (Vhost::new().await, Vhost::new().await);
    let setup = Sidecar::on(&vhost).args(["--vhost", &other.name]);
    let (rig, broker) = (Rig::start(&vhost, setup).await, Broker::shared().await);
    quorum_queue(&rig.client, "stuck").await;
    let exchanges = Vec::from_iter((0..10).map(|it| format!("stuck-{it}")));
    for exchange in &exchanges {
        rig.client
            .exchange(exchange, "fanout", Default::default())
            .await;
        rig.client.bind("stuck", exchange, "").await;
    }
    broker.take_majority(&vhost.name, "stuck").await;
    let large = |exchange: &String| Message::to("").target(exchange).body(vec![0; 100_000]);
    release_together(&rig, exchanges.iter().cycle().take(300).map(large)).await;

    let client = other.client().await;
    let mut inbox = client.inbox("q").await;
    client.send(Message::to("q").body(vec![0; 200_000])).await;
    inbox.next().await;
    rig.sidecar.await_metric(STALLED, exchanges.len()).await;
}

#[tokio::test]
async fn a_name_over_which_the_broker_ends_the_connection_is_dead_lettered_at_no_cost() {
    let mut rig = Rig::with(&["--release-attempts", "2"]).await;
    let mut dead = rig.client.dead_letters().await;
    // The broker cuts its error text in the middle of a character, and fails on that.
    let name =
        |number: usize| format!("{}{}", "x".repeat(number % 3), "换".repeat(72 + number / 3));
    let poison = (0..20).map(|it| Message::to("").target(&name(it)).number(it));
    let healthy = (0..3000).map(|it| Message::to("q").number(it));
    release_together(&rig, poison.chain(healthy)).await;

    let letters = dead.numbers(20).await.into_iter().sorted();
    assert_eq!(letters.collect_vec(), Vec::from_iter(0..20));
    assert_eq!(rig.inbox.numbers(3000).await, Vec::from_iter(0..3000));
    rig.assert_idle().await;
}

#[tokio::test]
async fn releases_stay_within_the_users_limit_on_channels() {
    let vhost = Vhost::new().await;
    let user = vhost.user("").await;
    let limit = format!("user-limits/{}/max-channels", user.name);
    vhost.management.put(&limit, json!({ "value": 30 })).await;
    let mut rig = Rig::start(&vhost, Sidecar::at(&vhost.url_as(&user))).await;
    let exchanges = Vec::from_iter((0..60).map(|it| format!("target-{it}")));
    for exchange in &exchanges {
        rig.fanout(exchange).await;
    }
    let message = |it: usize| Message::to("").target(&exchanges[it % 60]).number(it);
    release_together(&rig, (0..18_000).map(message)).await;

    let numbers = rig.inbox.numbers(18_000).await;
    assert!(numbers.iter().all_unique());
    rig.await_pending(0).await;
    rig.assert_idle().await;
}

#[tokio::test]
async fn releases_go_on_when_the_broker_allows_no_further_connection() {
    let mut rig = Rig::new().await;
    rig.assert_idle().await;
    rig.sidecar.ask(&["pause"]).await;
    rig.schedule((0..3000).map(|it| Message::to("q").number(it)))
        .await;
    let limit = format!("vhost-limits/{}/max-connections", rig.vhost.name);
    rig.vhost
        .management
        .put(&limit, json!({ "value": 1 }))
        .await;
    rig.sidecar.ask(&["resume"]).await;

    assert_eq!(rig.inbox.numbers(3000).await, Vec::from_iter(0..3000));
    rig.assert_idle().await;
}

#[tokio::test]
async fn retries_are_spread_out_so_that_first_attempts_find_no_backlog() {
    let rig = Rig::with(&["--release-rate", "2000"]).await;
    release_together(&rig, vec![Message::to("nowhere"); 4000]).await;
    let failed = async || rig.sidecar.metric("xdelay_release_failures_total").await >= 4000.0;
    eventually("every first attempt to fail", failed).await;
    rig.sidecar.ask(&["pause"]).await;

    let export = rig.sidecar.ask(&["export"]).await;
    let lines = export
        .lines()
        .map(|it| serde_json::from_str::<Value>(it).unwrap());
    let seconds = lines.filter_map(|it| Some(it["message"]["due"].as_str()?[..19].to_owned()));
    let by_second = seconds.counts();
    assert_eq!(by_second.values().sum::<usize>(), 4000);
    assert!(by_second.values().all(|&it| it <= 1100), "{by_second:?}");
}

#[tokio::test]
async fn a_flood_of_missing_exchanges_keeps_no_other_target_waiting() {
    const FAILURES: &str = "xdelay_release_failures_total";
    let mut rig = Rig::new().await;
    let exchanges = Vec::from_iter((0..20).map(|it| format!("working-{it}")));
    for exchange in &exchanges {
        rig.fanout(exchange).await;
    }
    let working = || exchanges.iter().map(|it| Message::to("").target(it));
    rig.schedule(working()).await;
    rig.inbox.take(exchanges.len()).await;
    let missing = (0..5000).map(|it| Message::to("").target(&format!("missing-{it}")));
    release_together(&rig, missing.chain(working())).await;

    rig.inbox.take(exchanges.len()).await;
    rig.sidecar.api("POST", "pause", Some(json!({}))).await;
    let failures = rig.sidecar.metric(FAILURES).await;
    assert!(failures < 2500.0, "{failures} went first");
}

/// A lane whose confirms are late pings the broker, and a new routing key makes the same lane wait
/// for a dry run. Pings and dry runs share a few channels, which the pings must give back.
#[tokio::test]
async fn releases_go_on_after_many_targets_have_met_a_silent_broker_and_a_new_routing_key() {
    const BURST_TARGETS: usize = 60;
    const STEADY_TARGETS: usize = 6;
    let vhost = Vhost::new().await;
    let proxy = Proxy::to(vhost.port).await;
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost.via(proxy.port))).await;
    for target in 0..BURST_TARGETS {
        rig.fanout(&target.to_string()).await;
    }
    let start = now_ms() + 2_000;
    let message = |target: usize, key, after_ms: i64| {
        let message = Message::to(key).target(&target.to_string());
        message.until(start + after_ms)
    };
    // Each burst meets a short silence, in which the pool grows. So every stalled lane can later get
    // a second channel.
    let bursts = [0, 400, 800];
    let burst = |after_ms| (0..BURST_TARGETS).map(move |it| message(it, "old", after_ms));
    let mut messages = Vec::from_iter(bursts.into_iter().flat_map(burst));
    for target in 0..STEADY_TARGETS {
        messages.extend((10..20).map(|step| message(target, "old", 100 * step)));
        messages.push(message(target, "new", 3_300));
    }
    let count = messages.len();
    let numbered = messages.into_iter().zip(0..).map(|(it, n)| it.number(n));
    rig.schedule(numbered).await;
    let short_silences = bursts.map(|after_ms| (after_ms - 50, after_ms + 100));
    for (from_ms, until_ms) in short_silences.into_iter().chain([(1_550, 3_600)]) {
        sleep_until_ms(start + from_ms).await;
        proxy.hold_replies();
        sleep_until_ms(start + until_ms).await;
        proxy.restore();
    }
    rig.inbox.each_at_least_once(count).await;
}
