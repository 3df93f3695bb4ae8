//! These tests run the shim on two nodes, one of whose clocks is wrong.

use super::*;

#[tokio::test]
async fn another_node_with_a_slow_clock_routes_new_bindings_and_makes_nothing_early() {
    // A new node joins the one that seems to have started first.
    let slow = Broker::private()
        .shim()
        .export("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1")
        .export("FAKETIME", "-20")
        .export("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        .start()
        .await;
    let exact = Broker::private().shim().joining(&slow).start().await;
    let ShimRig {
        vhost,
        client,
        mut sidecar,
        ..
    } = ShimRig::on(&exact, |setup| setup).await;
    let there = vhost.via(slow.port).client().await;
    let wall_ms = slow.ctl(&["eval", "os:system_time(millisecond)."]).await;
    assert!(now_ms() - wall_ms.trim().parse::<i64>().unwrap() > 19_000);

    // The slow node has built its tree of topics before the other one gets the next binding.
    client.delayed_exchange(EXCHANGE, "topic").await;
    let mut all = inbox_behind(&client, EXCHANGE, "#").await;
    there.send(order()).await;
    all.next().await;
    let mut inbox = inbox_behind(&there, EXCHANGE, "*.late").await;
    let mut other = inbox_behind(&client, EXCHANGE, "order.*").await;
    let late = || Message::to("order.late").through(EXCHANGE);
    for publisher in [&there, &client] {
        publisher.send(late()).await;
        tokio::join!(inbox.next(), other.next());
    }

    sidecar.kill();
    there.send(late().delay(6000).number(0)).await;
    sidecar.restart().await;
    there.send(late().delay(6000).number(1)).await;
    let on_slow = Vhost {
        management: slow.management,
        ..vhost
    };
    await_messages_delayed(&on_slow, EXCHANGE, 2).await;
    inbox.each_at_least_once(2).await;
}
