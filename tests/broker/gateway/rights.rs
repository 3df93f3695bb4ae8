//! A held publish meets the checks that the broker would make.

use lapin::types::AMQPValue;

use super::bare_client::{TUNING, declare};
use super::*;

/// Asserts that the gateway gives the same error as the broker does on its own port.
async fn assert_refused_as_by_the_broker(gated: &Gated, user: &User, message: Message) {
    let mut errors = Vec::new();
    for vhost in [&gated.vhost, &gated.gateway] {
        let mut bare = Bare::connect_as(vhost, user, TUNING).await;
        errors.push(bare.refusal_of(message.clone()).await);
    }
    assert_eq!(errors[0], errors[1]);
}

#[tokio::test]
async fn a_publish_that_the_broker_would_refuse_gets_its_error_and_is_not_stored() {
    let gated = Gated::new().await;
    let (vhost, client) = (&gated.vhost, &gated.client);
    client
        .exchange("topics", PLUGIN_TYPE, routing("topic"))
        .await;
    let named = later().delay(HOUR_MS).header("x-delay-id", text("a"));
    client.send(named).await;
    let user = vhost.user("").await;
    vhost.permit(&user, "", "^topics$", "").await;
    vhost.permit_topics(&user, "topics", "^mine").await;

    let topic = |key| Message::to(key).through("topics").delay(HOUR_MS);
    for message in [
        later().delay(HOUR_MS),
        later().header("x-delay-cancel", text("a")),
        topic("theirs"),
        topic("mine").with(|it| it.with_user_id("guest".into())),
        topic("mine").header("CC", AMQPValue::LongInt(5)),
    ] {
        assert_refused_as_by_the_broker(&gated, &user, message).await;
    }
    gated.assert_pending(1).await;

    // The reply to a cancel would be a publish to the default exchange.
    let cancel = topic("mine").header("x-delay-cancel", text("a"));
    let mut bare = Bare::connect_as(&gated.gateway, &user, TUNING).await;
    let close = bare.refusal_of(cancel.with(|it| it.with_reply_to("q".into())));
    assert!(close.await.text.contains("amq.default"));

    // In a stream of publishes, the gateway refuses exactly the publish that is not allowed.
    for number in 0..100 {
        let key = format!("{}.{number}", if number == 70 { "theirs" } else { "mine" });
        bare.publish(Message::to(&key).through("topics").delay(HOUR_MS));
    }
    assert!(bare.reply().await.unwrap_err().text.contains("theirs.70"));
    gated.assert_pending(71).await;
}

#[tokio::test]
async fn a_right_that_is_taken_away_ends_on_an_open_connection() {
    let gated = Gated::new().await;
    let user = gated.vhost.user("").await;
    let mut bare = Bare::connect_as(&gated.gateway, &user, TUNING).await;
    bare.call(methods::select_confirms()).await.unwrap();
    bare.publish(later().delay(HOUR_MS));
    bare.reply().await.unwrap();
    gated.vhost.permit(&user, "", "", "").await;
    // The broker itself forgets a permission only when a channel has been idle.
    let refused = async || {
        sleep_until_ms(now_ms() + 2_500).await;
        bare.publish(later().delay(HOUR_MS));
        bare.reply().await.is_err_and(|close| close.code == 403)
    };
    eventually("the refusal", refused).await;
}

#[tokio::test]
async fn only_who_may_configure_an_exchange_makes_it_delayed_or_ordinary() {
    let gated = Gated::new().await;
    gated
        .client
        .exchange("plain", "fanout", Default::default())
        .await;
    gated.client.bind("q", "plain", "").await;
    let user = gated.vhost.user("").await;
    gated.vhost.permit(&user, "", ".*", ".*").await;
    let mut bare = Bare::connect_as(&gated.gateway, &user, TUNING).await;
    for method in [
        declare("plain", PLUGIN_TYPE, routing("fanout"), |_| ()),
        declare("later", "topic", Default::default(), |_| ()),
        methods::delete_exchange("later"),
    ] {
        assert_eq!(bare.call(method).await.unwrap_err().code, 403);
    }
    let messages = [later(), Message::to("").through("plain")];
    gated
        .client
        .send_all(messages.map(|it| it.delay(HOUR_MS)))
        .await;
    assert_eq!(
        gated.direct.consume("q").await.next().await.exchange,
        "plain"
    );
    gated.assert_pending(1).await;
}

#[tokio::test]
async fn the_broker_checks_the_login_and_the_vhost() {
    let gated = Gated::new().await;
    let mut user = gated.vhost.user("").await;
    let elsewhere = Vhost::new().await.via(gated.gateway.port).url_as(&user);
    let refused = lapin::Connection::connect(&elsewhere, Default::default()).await;
    assert!(refused.unwrap_err().to_string().contains("NOT_ALLOWED"));
    user.password += "?";
    let mut bare = Bare::dial(gated.gateway.port).await;
    bare.log_in(&user);
    assert_eq!(bare.reply().await.unwrap_err().code, 403);
}

#[tokio::test]
async fn what_the_sidecar_could_never_release_is_refused() {
    let vhost = Vhost::new().await;
    let own = vhost.user("").await;
    vhost.permit(&own, ".*", "^x-delayed", ".*").await;
    let gated = Gated::start(&vhost, Sidecar::at(&vhost.url_as(&own))).await;
    let close = gated.bare().await.refusal_of(later().delay(1)).await;
    assert!(
        close.code == 403 && close.text.contains("xdelay's own"),
        "{close}"
    );
    gated.assert_pending(0).await;
}

#[tokio::test]
async fn in_a_stream_to_many_exchanges_each_needs_the_right_of_client_and_sidecar() {
    let vhost = Vhost::new().await;
    let (own, user) = (vhost.user("").await, vhost.user("").await);
    vhost.permit(&own, ".*", "^(?!not-sidecar)", ".*").await;
    vhost.permit(&user, "", "^(?!not-client)", "").await;
    let gated = Gated::start(&vhost, Sidecar::at(&vhost.url_as(&own))).await;
    let (allowed, denied) = (["a", "b", "c", "d"], ["not-client", "not-sidecar"]);
    for name in allowed.into_iter().chain(denied) {
        gated
            .client
            .exchange(name, PLUGIN_TYPE, routing("direct"))
            .await;
    }
    for (round, culprit) in (1..).zip(denied) {
        let mut bare = Bare::connect_as(&gated.gateway, &user, TUNING).await;
        for name in [&allowed[..], &[culprit], &allowed].concat() {
            bare.publish(Message::to("q").through(name).delay(HOUR_MS));
        }
        assert!(bare.reply().await.unwrap_err().text.contains(culprit));
        gated.assert_pending(round * allowed.len()).await;
    }
}
