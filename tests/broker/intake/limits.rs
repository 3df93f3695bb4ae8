//! These tests run the intake under the broker's limits.

use serde_json::json;

use crate::support::{Broker, Message, Rig, Sidecar, Vhost};

#[tokio::test]
async fn more_fronts_are_read_than_a_channel_may_have_consumers() {
    let broker = Broker::private().config("consumer_max_per_channel = 10");
    let broker = broker.start().await;
    let vhost = broker.vhost().await;
    let exchanges = Vec::from_iter((0..8).map(|number| format!("e{number}")));
    let fronts = exchanges.iter().flat_map(|it| ["--front", it]);
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost).args(fronts)).await;
    for exchange in &exchanges {
        rig.fanout(exchange).await;
    }
    let message = |number: usize| {
        let front = format!("x-delayed.to.{}", exchanges[number % 8]);
        Message::to("").through(&front).number(number)
    };
    rig.client.send_all((0..400).map(message)).await;
    let mut numbers = rig.inbox.numbers(400).await;
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(0..400));
    // A message that was not acked on its own channel would be delivered again.
    assert!(rig.sidecar.terminate().await.success());
    rig.sidecar.restart().await;
    rig.assert_idle().await;
}

#[tokio::test]
async fn a_limit_that_stops_the_intake_is_named() {
    for (scope, limit, value, named) in [
        ("vhost", "max-queues", 2, "queues for a vhost"),
        ("vhost", "max-connections", 0, "connections for a vhost"),
        ("user", "max-connections", 0, "connections for a user"),
        ("user", "max-channels", 0, "channels for a user"),
    ] {
        let vhost = Vhost::new().await;
        let user = vhost.user("").await;
        let name = if scope == "user" {
            &user.name
        } else {
            &vhost.name
        };
        let path = format!("{scope}-limits/{name}/{limit}");
        vhost.management.put(&path, json!({ "value": value })).await;
        let sidecar = Sidecar::at(&vhost.url_as(&user)).spawn();
        sidecar.await_log("cannot read the intake").await;
        let log = sidecar.logs();
        assert!(log.contains(named) && !log.contains("Create the"), "{log}");
    }
}
