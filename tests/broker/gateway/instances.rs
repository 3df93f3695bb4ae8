//! These tests cover the gateways of several sidecars on one PostgreSQL database.

use amq_protocol::protocol::connection::AMQPMethod::{Blocked, Unblocked};
use amq_protocol::protocol::{AMQPClass, basic};

use super::bare_client::declare;
use super::*;

async fn instance(vhost: &Vhost, database: &Database) -> Gated {
    let setup = Sidecar::on(vhost).env("XDELAY_POSTGRES_URL", database.url());
    Gated::start(vhost, setup).await
}

#[tokio::test]
async fn a_mark_holds_at_every_instance_as_soon_as_its_client_is_answered() {
    const ROUNDS: usize = 10;
    let (vhost, database) = tokio::join!(Vhost::new(), Database::new());
    let (one, other) = (
        instance(&vhost, &database).await,
        instance(&vhost, &database).await,
    );
    let mut inbox = one.direct.consume("q").await;
    let message = || Message::to("").through("fickle").delay(HOUR_MS);
    for round in 0..ROUNDS {
        one.direct
            .exchange("fickle", "fanout", Default::default())
            .await;
        one.direct.bind("q", "fickle", "").await;
        other.client.send(message().number(round)).await;
        assert_eq!(inbox.next().await.number(), round);
        one.client
            .exchange("fickle", PLUGIN_TYPE, routing("fanout"))
            .await;
        other.client.send(message().body("early")).await;
        one.client.delete_exchange("fickle").await;
    }
    one.assert_pending(ROUNDS).await;
}

#[tokio::test]
async fn while_the_store_is_away_a_delay_waits_and_all_else_works() {
    let (vhost, database) = tokio::join!(Vhost::new(), Database::new());
    let proxy = Proxy::to(database.port).await;
    let mut cut_off = instance(&vhost, &database.via(proxy.port)).await;
    let other = instance(&vhost, &database).await;
    other
        .client
        .exchange("brief", PLUGIN_TYPE, routing("fanout"))
        .await;
    proxy.refuse();
    cut_off.sidecar.unready().await;
    other
        .client
        .exchange("news", PLUGIN_TYPE, routing("fanout"))
        .await;
    other.client.bind("q", "news", "").await;

    let mut publishers = Vec::new();
    for exchange in ["later", "news"] {
        let mut bare = cut_off.bare().await;
        bare.call(methods::select_confirms()).await.unwrap();
        bare.publish(Message::to("q").through(exchange).delay(HOUR_MS));
        assert!(matches!(
            bare.reply().await,
            Ok(AMQPClass::Connection(Blocked(_)))
        ));
        publishers.push(bare);
    }
    let client = cut_off.gateway.client().await;
    client
        .exchange("later", PLUGIN_TYPE, routing("direct"))
        .await;
    let mut inbox = client.consume("q").await;
    client.send(later().body("marker")).await;
    assert!(inbox.before("marker").await.is_empty());

    // The instance that was cut off still has the deleted mark in memory, and must not act on it.
    other.client.delete_exchange("brief").await;
    let mut declarer = cut_off.bare().await;
    declarer.send(declare("brief", PLUGIN_TYPE, routing("fanout"), |_| ()));
    declarer.flush().await;
    client.send(later()).await;

    proxy.restore();
    declarer.reply().await.unwrap();
    other
        .client
        .send(Message::to("").through("brief").delay(HOUR_MS))
        .await;
    for mut bare in publishers {
        assert!(matches!(
            bare.reply().await,
            Ok(AMQPClass::Connection(Unblocked(_)))
        ));
        assert!(matches!(
            bare.reply().await,
            Ok(AMQPClass::Basic(basic::AMQPMethod::Ack(_)))
        ));
    }
    other.assert_pending(3).await;
}

#[tokio::test]
async fn a_second_declare_of_a_new_mark_also_waits_for_every_instance() {
    let (vhost, database) = tokio::join!(Vhost::new(), Database::new());
    let proxy = Proxy::to(database.port).await;
    let slow = instance(&vhost, &database.via(proxy.port)).await;
    let other = instance(&vhost, &database).await;
    let mut inbox = other.direct.consume("q").await;
    proxy.hold_replies();
    let mut first = other.bare().await;
    first.send(declare("news", PLUGIN_TYPE, routing("fanout"), |_| ()));
    first.flush().await;
    let marked = async || other.sidecar.ask(&["status"]).await.contains("news");
    eventually("one instance to have the mark", marked).await;

    other
        .client
        .exchange("news", PLUGIN_TYPE, routing("fanout"))
        .await;
    other.direct.bind("q", "news", "").await;
    let mut publisher = slow.bare().await;
    publisher.publish(Message::to("q").through("news").delay(HOUR_MS));
    publisher.publish(later().body("marker"));
    publisher.flush().await;
    proxy.restore();
    assert!(inbox.before("marker").await.is_empty());
}
