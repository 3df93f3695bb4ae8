//! These tests cover which messages an id names, as publishers and consumers see it.

use lapin::types::AMQPValue;

use crate::gateway::{Gated, PLUGIN_TYPE, later, routing};
use crate::support::*;

fn named(message: Message, id: &str) -> Message {
    message.header("x-delay-id", text(id))
}

fn keeping(message: Message) -> Message {
    named(message, "job").header("x-delay-if-exists", text("keep"))
}

#[tokio::test]
async fn one_id_for_two_queues_is_two_messages_and_a_cancel_takes_its_own() {
    let mut rig = Rig::new().await;
    let mut other = rig.client.inbox("other").await;
    let for_queue = |queue| named(Message::to(queue), "42").delay(HOUR_MS);
    // A `CC` header plays no part in which message an id names.
    let copies = AMQPValue::FieldArray(vec![text("q")].into());
    let third = for_queue("third").header("CC", copies);
    rig.schedule([for_queue("q"), for_queue("other"), third])
        .await;
    rig.await_pending(3).await;

    let cancel = Message::to("q").header("x-delay-cancel", text("42"));
    let cancel = cancel.with(|it| it.with_reply_to("q".into()));
    rig.client.send(cancel).await;
    assert_eq!(rig.inbox.next().await.text(), "cancelled");
    rig.client
        .send(for_queue("other").delay(0).body("new"))
        .await;
    assert_eq!(other.next().await.text(), "new");
    rig.await_pending(1).await;
    assert_eq!(rig.sidecar.pending("").await[0]["routing_key"], "third");
}

#[tokio::test]
async fn a_topic_permission_keeps_a_user_from_the_ids_of_other_routing_keys() {
    let gated = Gated::new().await;
    let (vhost, bob) = (&gated.vhost, &gated.client);
    bob.exchange("bills", PLUGIN_TYPE, routing("topic")).await;
    let bill = |key| Message::to(key).through("bills");
    bob.send(named(bill("bob.invoice"), "42").delay(HOUR_MS))
        .await;
    let before = gated.sidecar.pending("").await;
    let user = vhost.user("").await;
    vhost.permit(&user, "", "^bills$", "").await;
    vhost.permit_topics(&user, "bills", "^alice[.]").await;

    let alice = Client::connect(&gated.gateway.url_as(&user)).await;
    let cancel = |key| bill(key).header("x-delay-cancel", text("42"));
    alice.send(cancel("alice.invoice")).await;
    assert_eq!(gated.sidecar.pending("").await, before);
    let own = named(bill("alice.invoice"), "42").delay(HOUR_MS);
    alice.send(own).await;
    gated.assert_pending(2).await;
    alice.send(cancel("alice.invoice")).await;
    let refused = alice.publish(cancel("bob.invoice")).await.unwrap().await;
    assert!(refused.unwrap_err().to_string().contains("ACCESS_REFUSED"));
    assert_eq!(gated.sidecar.pending("").await, before);
}

#[tokio::test]
async fn a_job_that_schedules_its_next_run_with_keep_goes_on() {
    let gated = Gated::new().await;
    let mut inbox = gated.direct.consume("q").await;
    for (client, message) in [
        (&gated.client, later()),
        (&gated.direct, Message::to("q").target("later")),
    ] {
        for run in 0..20 {
            let job = keeping(message.clone()).delay(10).number(run);
            client.send(job).await;
            let arrival = inbox.next().await;
            assert_eq!(arrival.number(), run);
            assert_eq!(arrival.header_text("x-delayed-id"), "job");
        }
    }
}

#[tokio::test]
async fn a_message_that_gave_up_its_id_still_arrives_with_it_after_a_failure_and_a_kill() {
    let mut gated = Gated::new().await;
    let full = [
        ("x-max-length", 1.into()),
        ("x-overflow", text("reject-publish")),
    ];
    gated.direct.queue("full", table(full)).await;
    gated.direct.bind("full", "later", "full").await;
    let to_full = || Message::to("full").through("later");
    gated.direct.send(to_full().body("filler")).await;
    let job = |body, delay_ms| keeping(to_full()).delay(delay_ms).body(body);
    gated.client.send(job("old", 1)).await;
    gated.sidecar.await_log("a release failed").await;
    gated.client.send(job("next", HOUR_MS)).await;
    gated.client.send(job("dropped", HOUR_MS)).await;
    gated.assert_pending(2).await;

    gated.restart().await;
    let cancel = to_full().header("x-delay-cancel", text("job"));
    gated.client.send(cancel).await;
    gated.assert_pending(1).await;
    let arrivals = gated.direct.consume("full").await.take(2).await;
    assert_eq!(arrivals[1].text(), "old");
    assert_eq!(arrivals[1].header_text("x-delayed-id"), "job");
}
