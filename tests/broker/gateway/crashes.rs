//! In these tests the sidecar is killed or stopped while clients work.

use std::collections::BTreeSet;

use futures_util::StreamExt;

use super::*;

async fn assert_all_arrive(inbox: &mut Inbox, mut missing: BTreeSet<usize>) {
    while !missing.is_empty() {
        let arrival = inbox.next().await;
        arrival.assert_not_early();
        missing.remove(&arrival.number());
    }
}

/// Publishes until the connection ends, and gives the numbers that were confirmed.
async fn flood(client: Client, first: usize) -> Vec<usize> {
    let publish = async |number| {
        let confirm = client.publish(later().delay(300).number(number)).await;
        confirm.ok()?.await.ok()?.is_ack().then_some(number)
    };
    let confirms = futures_util::stream::iter(first..)
        .map(publish)
        .buffered(200);
    let confirmed = confirms.take_while(|it| std::future::ready(it.is_some()));
    confirmed.map(Option::unwrap).collect().await
}

async fn await_accepted(sidecar: &Sidecar, count: f64) {
    let busy = async || sidecar.metric("xdelay_accepted_total").await >= count;
    eventually("the load to build up", busy).await;
}

#[tokio::test]
async fn a_kill_under_load_loses_no_confirmed_message() {
    let mut gated = Gated::new().await;
    let mut inbox = gated.direct.consume("q").await;
    let mut confirmed = BTreeSet::new();
    for round in 0..3 {
        let load = flood(gated.gateway.client().await, round * 10_000_000);
        let (numbers, ()) = tokio::join!(load, async {
            await_accepted(&gated.sidecar, 1000.0).await;
            gated.sidecar.kill();
        });
        assert!(!numbers.is_empty());
        confirmed.extend(numbers);
        // The mark is as durable as the messages: nobody declares again.
        gated.restart().await;
    }
    assert_all_arrive(&mut inbox, confirmed).await;
}

/// Delays each message of `work` and acks it, with no confirms, until the connection ends.
async fn republish(client: Client) -> lapin::Result<()> {
    let (consuming, publishing) = (&client.channel, client.connection.create_channel().await?);
    consuming.basic_qos(100, Default::default()).await?;
    let (options, arguments) = Default::default();
    let work = consuming.basic_consume("work".into(), "".into(), options, arguments);
    let mut work = work.await?;
    while let Some(delivery) = work.next().await.transpose()? {
        let message = later().delay(300).body(delivery.data.clone());
        message.note_sent();
        let (properties, body) = (message.properties, &message.body);
        let options = Default::default();
        publishing
            .basic_publish("later".into(), "q".into(), options, body, properties)
            .await?;
        delivery.ack(Default::default()).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_kill_loses_nothing_of_a_consumer_that_republishes_and_then_acks() {
    const COUNT: usize = 5000;
    let mut gated = Gated::new().await;
    let mut inbox = gated.direct.consume("q").await;
    gated.direct.queue("work", Default::default()).await;
    let work = (0..COUNT).map(|number| Message::to("work").through("").number(number));
    gated.direct.send_all(work).await;
    for _ in 0..3 {
        let worker = tokio::spawn(republish(gated.gateway.client().await));
        let started = async || {
            gated.sidecar.metric("xdelay_accepted_total").await >= 300.0
                || gated.direct.depth("work").await == 0
        };
        eventually("the worker to get going", started).await;
        gated.restart().await;
        worker.abort();
    }
    tokio::spawn(republish(gated.gateway.client().await));
    assert_all_arrive(&mut inbox, (0..COUNT).collect()).await;
}

#[tokio::test]
async fn a_stop_confirms_exactly_what_it_stored_and_takes_what_was_on_its_way() {
    let mut gated = Gated::new().await;
    let mut inbox = gated.direct.consume("q").await;
    let mut careless = gated.bare().await;
    let load = flood(gated.gateway.client().await, 0);
    let (confirmed, status, ()) = tokio::join!(
        load,
        async {
            await_accepted(&gated.sidecar, 1000.0).await;
            gated.sidecar.terminate().await
        },
        async {
            assert_eq!(careless.reply().await.unwrap_err().code, 320);
            careless.publish(later().delay(300).body("last"));
            careless.send_on(0, methods::connection_closed());
            assert_eq!(careless.any_frame().await, None);
        }
    );
    assert!(status.success());
    gated.restart().await;
    gated.client.send(later().delay(300).body("marker")).await;
    let (last, rest): (Vec<_>, Vec<_>) = inbox
        .before("marker")
        .await
        .into_iter()
        .partition(|it| it.text() == "last");
    assert_eq!(last.len(), 1);
    assert_eq!(Vec::from_iter(rest.iter().map(Arrival::number)), confirmed);
}

#[tokio::test]
async fn a_stop_takes_no_message_that_its_consumer_would_not_get() {
    let mut gated = Gated::new().await;
    let mut bare = gated.bare().await;
    bare.call(bare_client::consume_without_acks())
        .await
        .unwrap();
    gated.sidecar.process.signal(rustix::process::Signal::TERM);
    assert_eq!(bare.reply().await.unwrap_err().code, 320);
    gated.direct.send(later()).await;
    gated.sidecar.process.exited().await;
    assert_eq!(gated.direct.depth("q").await, 1);
}
