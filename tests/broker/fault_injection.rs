//! These tests check that the faults which other tests inject do take effect.

use std::time::Duration;

use crate::support::*;

#[tokio::test]
async fn the_proxy_holds_and_cuts_connections() {
    let vhost = Vhost::new().await;
    let proxy = Proxy::to(vhost.port).await;
    let direct = vhost.client().await;
    let proxied = vhost.via(proxy.port).client().await;
    let mut inbox = direct.inbox("q").await;

    proxy.black_hole();
    let message = Message::to("q").through("").body("held");
    let confirm = proxied.publish(message).await.unwrap();
    inbox.assert_silent(Duration::from_millis(300)).await;
    proxy.restore();
    assert_eq!(inbox.next().await.text(), "held");
    assert!(confirm.await.unwrap().is_ack());

    proxy.cut();
    let closed = async || !proxied.connection.status().connected();
    eventually("the connection to close", closed).await;
}

#[tokio::test]
#[should_panic(expected = "ms early")]
async fn an_early_message_is_intercepted_whatever_due_time_it_claims() {
    let client = Vhost::new().await.client().await;
    let mut inbox = client.inbox("q").await;
    let message = Message::to("q").through("");
    for (receipt, delay) in [("punctual", 0), ("early", HOUR_MS)] {
        let message = message
            .clone()
            .delay(delay)
            .header("x-delayed-receipt", text(receipt))
            .header("x-delayed-due", text("2020-01-01T00:00:00Z"));
        client.send(message).await;
        let arrival = inbox.next().await;
        arrival.assert_not_early();
        sleep_until_ms(arrival.at_ms()).await;
    }
}
