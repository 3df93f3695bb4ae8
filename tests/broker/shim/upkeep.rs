//! These tests check what the shim declares, counts and sweeps by itself.

use super::*;

fn shim_queues(names: Vec<String>) -> Vec<String> {
    Vec::from_iter(names.into_iter().filter(|it| it.starts_with(SHIM_QUEUE)))
}

#[tokio::test]
async fn a_new_vhost_works_from_its_first_publishes() {
    let ShimRig { user, sidecar, .. } = ShimRig::new().await;
    let vhost = Broker::shared_with_shim().await.vhost().await;
    vhost.permit(&user, ".*", ".*", ".*").await;
    let client = vhost.client().await;
    let mut inbox = orders(&client).await;
    lead_into(&client, "events", EXCHANGE).await;
    let publishers = (0..5).map(async |number| {
        let message = order().through("events").delay(200).number(number);
        vhost.client().await.send(message).await;
    });
    futures_util::future::join_all(publishers).await;
    inbox.each_at_least_once(5).await;

    client.delete_queue(SHIM_QUEUE).await;
    client.send(order().delay(200).number(0)).await;
    inbox.each_at_least_once(1).await;

    vhost.delete().await;
    let status = async || sidecar.ask_json(&["status"]).await.to_string();
    let quoted = format!("{:?}", vhost.name);
    eventually("the vhost to be left", async || {
        !status().await.contains(&quoted)
    })
    .await;
}

#[tokio::test]
async fn many_exchanges_share_one_queue_and_show_their_counts() {
    let count = std::env::var("XDELAY_TEST_EXCHANGES").map_or(700, |it| it.parse().unwrap());
    let ShimRig {
        vhost,
        client,
        sidecar,
        ..
    } = ShimRig::new().await;
    // The counts of these exchanges do not fit one frame.
    let name = |number: usize| format!("{number:0>200}");
    for number in 0..count {
        client.delayed_exchange(&name(number), "direct").await;
    }
    let message = |number| order().through(&name(number)).delay(HOUR_MS);
    client.send_all((0..count).chain([0]).map(message)).await;
    await_messages_delayed(&vhost, &name(0), 2).await;
    await_messages_delayed(&vhost, &name(count - 1), 1).await;
    assert_eq!(shim_queues(queue_names(&vhost).await), [SHIM_QUEUE]);

    sidecar.ask(&["purge", "--all", "--yes"]).await;
    await_messages_delayed(&vhost, &name(0), 0).await;
}

#[tokio::test]
async fn the_queue_of_a_deleted_exchange_is_swept_once_it_is_empty() {
    let ShimRig {
        vhost,
        client,
        mut sidecar,
        ..
    } = ShimRig::new().await;
    client.delayed_exchange(EXCHANGE, "direct").await;
    lead_into(&client, "events", EXCHANGE).await;
    sidecar.kill();
    client.send(order().through("events").delay(HOUR_MS)).await;
    client.delete_exchange(EXCHANGE).await;
    assert_eq!(shim_queues(queue_names(&vhost).await).len(), 2);
    sidecar.restart().await;
    let is_swept = async || shim_queues(queue_names(&vhost).await) == [SHIM_QUEUE];
    eventually("the sweep", is_swept).await;
    assert_eq!(sidecar.pending("").await.len(), 1);
    assert!(!sidecar.logs().contains("cannot read the intake"));

    let mut inbox = orders(&client).await;
    lead_into(&client, "events", EXCHANGE).await;
    client.send(order().through("events").delay(100)).await;
    inbox.next().await.assert_not_early();
}
