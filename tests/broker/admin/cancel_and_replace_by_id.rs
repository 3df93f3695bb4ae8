//! These tests cancel and replace messages by their ids.

use std::collections::BTreeSet;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;

use super::{fields, named};
use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum WayIn {
    Intake,
    Gateway,
}

/// This publisher uses one of the ways in to the exchange `orders`, which leads to `q`.
struct Shop {
    rig: Rig,
    way_in: WayIn,
    publisher: Client,
    replies: Inbox,
}

impl Shop {
    async fn open(way_in: WayIn, args: &[&str]) -> Self {
        let port = free_port();
        let listen = format!("127.0.0.1:{port}");
        let rig = Rig::with(&[args, &["--gateway-listen", &listen]].concat()).await;
        let (vhost, kind) = match way_in {
            WayIn::Intake => (rig.vhost.clone(), "fanout"),
            WayIn::Gateway => (rig.vhost.via(port), "x-delayed-message"),
        };
        let publisher = vhost.client().await;
        let arguments = table([("x-delayed-type", text("fanout"))]);
        publisher.exchange("orders", kind, arguments).await;
        publisher.bind("q", "orders", "").await;
        Self {
            replies: publisher.inbox("replies").await,
            rig,
            way_in,
            publisher,
        }
    }

    fn addressed(&self, message: Message) -> Message {
        match self.way_in {
            WayIn::Intake => message.target("orders"),
            WayIn::Gateway => message.through("orders"),
        }
    }

    async fn send(&self, messages: impl IntoIterator<Item = Message>) {
        let messages = messages.into_iter().map(|it| self.addressed(it));
        self.publisher.send_all(messages).await;
    }

    async fn outcome_of(&mut self, id: &str) -> String {
        self.send([cancel(id)]).await;
        let reply = self.replies.next().await;
        assert_eq!(reply.header_text("x-delayed-id"), id);
        assert_eq!(reply.header_text("x-delayed-outcome"), reply.text());
        let correlation_id = reply.properties.correlation_id().as_ref();
        assert_eq!(correlation_id.unwrap().as_str(), id);
        reply.text().into()
    }

    /// Makes whatever is left due now, and returns the bodies that arrive.
    async fn flush(&mut self) -> Vec<String> {
        self.send([named("end", 24 * HOUR_MS)]).await;
        let stored = async || !self.rig.sidecar.pending("id=end").await.is_empty();
        eventually("the last message to be stored", stored).await;
        self.rig.sidecar.ask(&["release", "--all"]).await;
        let arrivals = self.rig.inbox.before("end").await;
        arrivals.iter().map(|it| it.text().into()).collect()
    }
}

fn cancel(id: &str) -> Message {
    let message = Message::to("q").header("x-delay-cancel", text(id));
    message.with(|it| {
        it.with_reply_to("replies".into())
            .with_correlation_id(id.into())
    })
}

async fn close_unpaid_orders(way_in: WayIn) {
    let mut shop = Shop::open(way_in, &[]).await;
    let close = |order: &str| named(order, 0).header("x-delay", text("30m"));
    shop.send([close("order-42"), close("order-43")]).await;

    assert_eq!(shop.outcome_of("order-42").await, "cancelled");
    assert_eq!(shop.outcome_of("order-42").await, "not-found");
    let sidecar = &shop.rig.sidecar;
    assert_eq!(
        fields(&sidecar.pending("exchange=orders").await, "id"),
        ["order-43"]
    );
    assert_eq!(sidecar.metric("xdelay_cancelled_total").await, 1.0);
    assert_eq!(sidecar.metric("xdelay_cancel_missed_total").await, 1.0);

    shop.send([named("order-44", 200)]).await;
    let unpaid = shop.rig.inbox.next().await;
    unpaid.assert_not_early();
    assert_eq!(unpaid.header_text("x-delayed-id"), "order-44");
    assert_eq!(unpaid.header("x-delay-id"), None);
    assert_ne!(shop.outcome_of("order-44").await, "cancelled");
    assert_eq!(shop.flush().await, ["order-43"]);
}

#[tokio::test]
async fn a_paid_order_is_not_closed_on_the_intake() {
    close_unpaid_orders(WayIn::Intake).await;
}

#[tokio::test]
async fn a_paid_order_is_not_closed_at_the_gateway() {
    close_unpaid_orders(WayIn::Gateway).await;
}

#[tokio::test]
async fn an_id_replaces_unless_told_to_keep_and_all_acts_in_the_order_sent() {
    for way_in in [WayIn::Intake, WayIn::Gateway] {
        let mut shop = Shop::open(way_in, &[]).await;
        let keep = |message: Message| message.header("X-Delay-If-Exists", text(" Keep "));
        let twin = Message::to("q").with(|it| it.with_message_id("same".into()));
        shop.send([
            named("replaced", HOUR_MS).body("old"),
            named("kept", 2 * HOUR_MS).body("first"),
            named("replaced", 3 * HOUR_MS).body("new"),
            keep(named("kept", 1).body("second")),
            cancel("again"),
            named("again", HOUR_MS).body("cancelled"),
            cancel("again"),
            keep(named("again", 4 * HOUR_MS).body("scheduled anew")),
            named("", HOUR_MS).header("x-delay-id", 42),
            cancel("42"),
            twin.clone().delay(5 * HOUR_MS).body("twin"),
            twin.delay(5 * HOUR_MS).body("twin"),
        ])
        .await;
        let expected = ["first", "new", "scheduled anew", "twin", "twin"];
        assert_eq!(shop.flush().await, expected);
    }
}

#[tokio::test]
async fn an_id_belongs_to_one_exchange() {
    let mut shop = Shop::open(WayIn::Intake, &[]).await;
    shop.rig.schedule([named("a", HOUR_MS)]).await;
    assert_eq!(shop.outcome_of("a").await, "not-found");
    shop.send([named("a", HOUR_MS)]).await;
    assert_eq!(shop.outcome_of("a").await, "cancelled");
    assert_eq!(shop.rig.sidecar.pending("id=a").await[0]["exchange"], "");
}

#[tokio::test]
async fn a_cancel_reaches_a_message_between_two_release_attempts() {
    let rig = Rig::new().await;
    rig.schedule([named("a", 0).target("missing")]).await;
    let sidecar = &rig.sidecar;
    let failed = async || sidecar.pending("id=a").await[0]["reason"] == "no-exchange";
    eventually("a release to fail", failed).await;
    // An attempt to release the message may be under way at this very moment.
    eventually("the cancel to succeed", async || {
        let cancel = sidecar.api("DELETE", "messages?exchange=missing&id=a", None);
        let status = cancel.await.status;
        assert!([200, 409].contains(&status), "{status}");
        status == 200
    })
    .await;
    rig.await_pending(0).await;
    assert_eq!(rig.client.depth(DEAD_LETTERS).await, 0);
}

/// Each delivery sets off a cancel for a message just behind it, by AMQP or by HTTP.
async fn race(way_in: WayIn) {
    const COUNT: usize = 1500;
    let mut shop = Shop::open(way_in, &["--release-rate", "500"]).await;
    let sidecar = &shop.rig.sidecar;
    sidecar.ask(&["pause", "--exchange", "orders"]).await;
    let ids = (0..COUNT).map(|number| number.to_string());
    shop.send(ids.chain(["end".into()]).map(|id| named(&id, 1)))
        .await;
    shop.rig.await_pending(COUNT + 1).await;
    assert_eq!(shop.outcome_of("700").await, "cancelled");

    let (mut tried, mut cancelled) = (BTreeSet::from([700]), BTreeSet::from([700]));
    let (mut delivered, mut replies_owed) = (BTreeSet::new(), 0);
    let mut calls = FuturesUnordered::new();
    let sidecar = &shop.rig.sidecar;
    sidecar.ask(&["resume"]).await;
    let mut ended = false;
    while !ended || replies_owed > 0 || !calls.is_empty() {
        tokio::select! {
            arrival = shop.rig.inbox.next() => {
                if arrival.text() == "end" {
                    ended = true;
                    continue;
                }
                assert!(delivered.insert(arrival.number()), "{arrival:?} came twice");
                let next = arrival.number() + fastrand::usize(..1 << fastrand::u8(..8));
                if next >= COUNT || !tried.insert(next) {
                    continue;
                } else if next.is_multiple_of(2) {
                    let message = shop.addressed(cancel(&next.to_string()));
                    drop(shop.publisher.publish(message).await.unwrap());
                    replies_owed += 1;
                } else {
                    let call = format!("messages?exchange=orders&id={next}");
                    calls.push(async move { (next, sidecar.api("DELETE", &call, None).await) });
                }
            }
            reply = shop.replies.next() => {
                replies_owed -= 1;
                if reply.text() == "cancelled" {
                    cancelled.insert(reply.header_text("x-delayed-id").parse().unwrap());
                }
            }
            Some((number, response)) = calls.next() => match response.status {
                200 => drop(cancelled.insert(number)),
                status => assert!([404, 409].contains(&status), "{response:?}"),
            },
        }
    }
    let (won, lost) = (cancelled.len(), tried.len() - cancelled.len());
    eprintln!("{won} cancels came in time, and {lost} too late");
    assert_eq!(Vec::from_iter(&cancelled & &delivered), [0; 0]);
    assert_eq!(&cancelled | &delivered, (0..COUNT).collect());
}

#[tokio::test]
async fn no_cancelled_message_is_delivered_when_the_intake_races_release() {
    race(WayIn::Intake).await;
}

#[tokio::test]
async fn no_cancelled_message_is_delivered_when_the_gateway_races_release() {
    race(WayIn::Gateway).await;
}

#[tokio::test]
async fn after_a_crash_what_may_have_been_delivered_is_not_called_cancelled() {
    let vhost = Vhost::new().await;
    let proxy = Proxy::to(vhost.port).await;
    let setup = Sidecar::on(&vhost.via(proxy.port)).args(["--release-rate", "5"]);
    let mut rig = Rig::start(&vhost, setup).await;
    // A lane that is a few seconds old asks the broker again, and would wait for the held reply.
    rig.sidecar.ask(&["pause"]).await;
    let messages = (0..1000).map(|number| named(&number.to_string(), 0));
    rig.schedule(messages.chain([named("far", HOUR_MS), named("gone", HOUR_MS)]))
        .await;
    rig.sidecar.ask(&["cancel", "--id", "gone"]).await;
    rig.sidecar.ask(&["resume"]).await;
    let mut unconfirmed = rig.inbox.next().await;
    proxy.hold_replies();
    let held_from = now_ms();
    while unconfirmed.at_ms() < held_from + 500 {
        unconfirmed = rig.inbox.next().await;
    }
    rig.sidecar.kill();
    proxy.refuse();
    rig.sidecar.respawn();
    rig.sidecar.unready().await;

    let (sidecar, id) = (&rig.sidecar, unconfirmed.text());
    let cancel = async |id| {
        sidecar
            .api("DELETE", &format!("messages?id={id}"), None)
            .await
    };
    assert_eq!(cancel(id).await.status, 409);
    assert_eq!(cancel("gone").await.status, 404);
    assert_eq!(cancel("far").await.status, 200);
    assert_eq!(
        sidecar.pending(&format!("id={id}")).await[0]["state"],
        "in-doubt"
    );
    assert!(
        sidecar
            .refusal(&["cancel", "--id", id])
            .await
            .contains("too late")
    );
    let postpone = ["reschedule", "--id", id, "--delay", "1h"];
    assert!(sidecar.refusal(&postpone).await.contains("too late"));
    let restored = Sidecar::on(&Vhost::new().await).start().await;
    let export = sidecar.ask(&["export"]).await;
    assert!(restored.attempt(&["import"], export).await.succeeded);
    let refusal = restored.refusal(&["cancel", "--id", id]).await;
    assert!(refusal.contains("too late"), "{refusal}");
    assert_eq!(sidecar.ask_json(&["purge", "--id", id]).await["changed"], 1);
}

#[tokio::test]
async fn a_message_whose_ack_was_lost_is_not_called_cancelled_until_it_has_come_in_again() {
    for crashes in [false, true] {
        let vhost = Vhost::new().await;
        let proxy = Proxy::to(vhost.port).await;
        let mut rig = Rig::start(&vhost, Sidecar::on(&vhost.via(proxy.port))).await;
        rig.schedule([named("acked", HOUR_MS)]).await;
        // The cancel succeeds once the broker is known to have the ack.
        let postpone = |id| ["reschedule", "--id", id, "--delay", "2h"];
        rig.sidecar.ask(&postpone("acked")).await;
        proxy.hold_requests();
        rig.schedule([named("unacked", HOUR_MS)]).await;
        proxy.refuse();
        if crashes {
            rig.sidecar.respawn();
        }
        rig.sidecar.unready().await;

        let cancel = async |sidecar: &Sidecar, id| {
            let call = format!("messages?id={id}");
            sidecar.api("DELETE", &call, None).await
        };
        assert_eq!(cancel(&rig.sidecar, "acked").await.status, 200);
        let refused = cancel(&rig.sidecar, "unacked").await;
        assert_eq!(refused.status, 409);
        assert!(refused.body.contains("once more"), "{refused:?}");
        rig.sidecar.refusal(&postpone("unacked")).await;

        proxy.restore();
        let succeeds = async || cancel(&rig.sidecar, "unacked").await.status == 200;
        eventually("the cancel to succeed", succeeds).await;
        rig.assert_idle().await;
        rig.await_pending(0).await;
    }
}

/// The queues of a node that is cut off still take acks and report their depths.
#[tokio::test]
async fn a_message_whose_ack_no_majority_has_is_not_called_cancelled() {
    let broker = Broker::shared().await;
    let vhost = broker.vhost().await;
    let proxy = Proxy::to(vhost.port).await;
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost.via(proxy.port))).await;
    rig.assert_idle().await;
    proxy.hold_requests();
    rig.schedule([named("unacked", HOUR_MS)]).await;
    let queues = [INTAKE, "x-delayed.owner.alive"];
    join_all(queues.map(|it| broker.take_majority(&vhost.name, it))).await;
    proxy.restore();

    let cancel = async || {
        let response = rig.sidecar.api("DELETE", "messages?id=unacked", None);
        response.await.status
    };
    assert_eq!(cancel().await, 409);
    join_all(queues.map(|it| broker.restore_majority(&vhost.name, it))).await;
    eventually("the cancel to succeed", async || cancel().await == 200).await;
    rig.assert_idle().await;
    rig.await_pending(0).await;
}
