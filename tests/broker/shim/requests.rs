//! These tests send xdelay's own headers, and unusual values of `x-delay`, through the shim.

use lapin::types::DecimalValue;

use super::*;

#[tokio::test]
async fn requests_for_an_id_act_in_the_order_sent_whatever_their_priority() {
    let ShimRig {
        client,
        mut sidecar,
        ..
    } = ShimRig::new().await;
    let mut inbox = orders(&client).await;
    lead_into(&client, "events", EXCHANGE).await;
    let has_routed_note = Broker::shared_with_shim().await.version().await >= (4, 2);
    let sources = &[EXCHANGE, "events"][..1 + usize::from(has_routed_note)];
    sidecar.kill();
    let urgent = |message: Message| message.with(|it| it.with_priority(9));
    let with_id = |id, delay_ms| order().delay(delay_ms).header("x-delay-id", text(id));
    for source in sources {
        for message in [
            with_id("cancelled", HOUR_MS),
            with_id("replaced", HOUR_MS),
            with_id("kept", 3000).body("kept"),
            urgent(order().header("X-Delay-Cancel", text("cancelled"))),
            urgent(with_id("replaced", 3000).body("replacement")),
            urgent(with_id("kept", HOUR_MS).header("x-delay-if-exists", text("keep"))),
        ] {
            client.send(message.through(source)).await;
        }
    }
    client
        .send(order().until(now_ms() + 5000).body("marker"))
        .await;
    sidecar.restart().await;
    let mut came = inbox.before("marker").await;
    came.sort_by_key(|it| it.body.clone());
    let expected = ["kept", "replacement"].map(|it| vec![it; sources.len()]);
    assert_eq!(
        Vec::from_iter(came.iter().map(Arrival::text)),
        expected.concat()
    );
    let is_empty = async || sidecar.pending("").await.is_empty();
    eventually("the store to empty", is_empty).await;
}

#[tokio::test]
async fn a_value_that_means_now_is_delivered_once_and_a_bad_one_is_a_dead_letter() {
    let ShimRig {
        client, sidecar, ..
    } = ShimRig::new().await;
    let mut inbox = orders(&client).await;
    let decimal_zero = AMQPValue::DecimalValue(DecimalValue { scale: 1, value: 0 });
    let now = [
        text("0s"),
        text(" -5"),
        text("0.0"),
        text("-5m"),
        decimal_zero,
        AMQPValue::Void,
    ];
    for delay in now {
        client.send(order().header("x-delay", delay)).await;
        inbox.next().await;
    }
    for name in ["x-delay-until", "x-opt-delivery-time"] {
        let overridden = order().header("x-delay", text("abc")).header(name, 0);
        client.send(overridden).await;
        assert_eq!(inbox.next().await.header_text("x-delay"), "0");
    }
    assert_eq!(sidecar.metric("xdelay_accepted_total").await, 6.0);

    let mut dead = client.dead_letters().await;
    for (name, value) in [("x-delay", "1,500"), ("x-delay-untill", "5")] {
        client.send(order().header(name, text(value))).await;
        let letter = dead.next().await;
        assert!(letter.header_text("x-delayed-error").contains(name));
        assert_eq!(letter.header_text("x-delayed-exchange"), EXCHANGE);
    }
    client.send(order().delay(50).body("marker")).await;
    assert!(inbox.before("marker").await.is_empty());
}

#[tokio::test]
async fn an_invalid_expiration_is_refused_as_on_any_exchange() {
    let ShimRig { client, .. } = &ShimRig::new().await;
    client.delayed_exchange(EXCHANGE, "direct").await;
    let message = order()
        .delay(50)
        .with(|it| it.with_expiration("soon".into()));
    let refusal = async { client.publish(message).await?.await }.await;
    assert!(
        refusal
            .unwrap_err()
            .to_string()
            .contains("invalid expiration")
    );
}

#[tokio::test]
async fn x_death_goes_on_counting_in_a_retry_loop() {
    use futures_util::StreamExt;

    let ShimRig { client, .. } = &ShimRig::new().await;
    client.delayed_exchange(EXCHANGE, "direct").await;
    client
        .queue("work", table([("x-dead-letter-exchange", text("retry"))]))
        .await;
    client.bind("work", EXCHANGE, KEY).await;
    client.delayed_exchange("retry", "direct").await;
    client.bind("work", "retry", KEY).await;
    let (options, arguments) = Default::default();
    let consuming = client
        .channel
        .basic_consume("work".into(), "".into(), options, arguments);
    let mut consumer = consuming.await.unwrap();
    client.send(order().delay(50)).await;
    for round in 0..4 {
        let delivery = within("a delivery", consumer.next())
            .await
            .unwrap()
            .unwrap();
        let headers = delivery.properties.headers().clone().unwrap();
        let count = headers.inner().get("x-death").map_or(0, |deaths| {
            let last = deaths.as_array().unwrap().as_slice()[0].as_field_table();
            last.unwrap().inner()["count"].as_long_long_int().unwrap()
        });
        assert_eq!(count, round);
        delivery.reject(Default::default()).await.unwrap();
    }
}
