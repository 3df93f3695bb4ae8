//! These tests cover delayed requests with direct reply-to.

use amq_protocol::protocol::basic::AMQPMethod::{Ack, Consume, Return};
use amq_protocol::protocol::tx::AMQPMethod::CommitOk;
use amq_protocol::protocol::{AMQPClass, basic};

use super::bare_client::{TUNING, commit};
use super::*;

const DIRECT: &str = "amq.rabbitmq.reply-to";

fn consume_replies(nowait: bool) -> AMQPClass {
    AMQPClass::Basic(Consume(basic::Consume {
        queue: DIRECT.into(),
        consumer_tag: DIRECT.into(),
        no_ack: true,
        nowait,
        ..Default::default()
    }))
}

fn asking(message: Message) -> Message {
    message.with(|it| it.with_reply_to(DIRECT.into()))
}

fn request(body: &str) -> Message {
    asking(later().delay(50).body(body))
}

/// Echoes the next request, which has to have this body, and asserts that `client` gets the echo.
async fn assert_answered(gated: &Gated, requests: &mut Inbox, client: &mut Bare, body: &str) {
    client.flush().await;
    let request = requests.next().await;
    assert_eq!(request.header("x-delay"), Some(&(-50).into()));
    let address = request.properties.reply_to().as_ref().unwrap();
    let mut reply = Message::to(address.as_str())
        .through("")
        .body(request.text());
    reply.mandatory = false;
    gated.direct.send(reply).await;
    assert_eq!(client.delivery().await.1, body);
}

#[tokio::test]
async fn each_new_reply_consumer_gets_its_answers() {
    let gated = Gated::new().await;
    let mut requests = gated.direct.consume("q").await;
    let mut bare = gated.bare().await;
    for _ in 0..3 {
        bare.send(consume_replies(true));
        for body in ["one", "two"] {
            bare.publish(request(body));
            assert_answered(&gated, &mut requests, &mut bare, body).await;
        }
        bare.call(methods::stop_consuming(DIRECT)).await.unwrap();
    }
}

#[tokio::test]
async fn confirms_and_returns_stay_the_clients_own() {
    let gated = Gated::new().await;
    let mut requests = gated.direct.consume("q").await;
    let mut bare = gated.bare().await;
    bare.call(methods::select_confirms()).await.unwrap();
    bare.call(consume_replies(false)).await.unwrap();
    let unroutable = |body| asking(Message::to("nobody").through("").body(body));
    bare.publish(unroutable("before"));
    bare.publish(request("one"));
    bare.publish(unroutable("after"));
    let (mut open, mut returned) = (vec![1, 2, 3], Vec::new());
    while !open.is_empty() {
        match bare.reply().await.unwrap() {
            AMQPClass::Basic(Return(_)) => returned.push(bare.body().await),
            AMQPClass::Basic(Ack(ack)) if open.contains(&ack.delivery_tag) => {
                open.retain(|&it| it > ack.delivery_tag || it < ack.delivery_tag && !ack.multiple);
            }
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(returned, ["before", "after"]);
    assert_answered(&gated, &mut requests, &mut bare, "one").await;
}

#[tokio::test]
async fn a_transaction_commits_only_when_the_client_says_so() {
    let gated = Gated::new().await;
    let mut requests = gated.direct.consume("q").await;
    let mut others = gated.direct.inbox("others").await;
    let other = |body| Message::to("others").through("").body(body);
    for consumes_first in [true, false] {
        let mut bare = gated.bare().await;
        let mut setup = [methods::select_transactions(), consume_replies(false)];
        setup.rotate_left(consumes_first.into());
        for method in setup {
            bare.call(method).await.unwrap();
        }
        for (body, end) in [("undone", methods::roll_back()), ("done", commit())] {
            bare.publish(other(body));
            bare.publish(request(body));
            let answer = bare.call(end).await.unwrap();
            assert_eq!(matches!(answer, AMQPClass::Tx(CommitOk(_))), body == "done");
        }
        assert_eq!(others.next().await.text(), "done");
        assert_answered(&gated, &mut requests, &mut bare, "done").await;
    }

    let mut bare = gated.bare().await;
    bare.call(methods::select_transactions()).await.unwrap();
    bare.publish(other("refused"));
    bare.call(consume_replies(false)).await.unwrap();
    bare.publish(request("refused"));
    let close = bare.reply().await.unwrap_err();
    assert!(close.text.contains("before the first publish"), "{close}");
    gated.direct.send(other("marker")).await;
    assert!(others.before("marker").await.is_empty());
}

#[tokio::test]
async fn a_cancel_is_answered_once_at_the_gateway_and_at_the_intake() {
    let gated = Gated::new().await;
    for (vhost, address) in [(&gated.gateway, later()), (&gated.vhost, Message::to("q"))] {
        let mut bare = Bare::connect(vhost).await;
        bare.call(consume_replies(false)).await.unwrap();
        let named = address.clone().header("x-delay-id", text("a"));
        bare.publish(named.delay(HOUR_MS));
        for outcome in ["cancelled", "not-found"] {
            bare.publish(asking(address.clone().header("x-delay-cancel", text("a"))));
            assert_eq!(bare.delivery().await.1, outcome);
        }
    }
}

#[tokio::test]
async fn a_request_with_no_reply_consumer_gets_the_brokers_error() {
    let gated = Gated::new().await;
    let mut errors = Vec::new();
    for vhost in [&gated.vhost, &gated.gateway] {
        let mut bare = Bare::connect(vhost).await;
        errors.push(bare.refusal_of(request("never had one")).await);
        bare.call(consume_replies(false)).await.unwrap();
        bare.call(methods::stop_consuming(DIRECT)).await.unwrap();
        errors.push(bare.refusal_of(request("cancelled it")).await);
    }
    assert_eq!(errors[..2], errors[2..]);
    gated.assert_pending(0).await;
}

#[tokio::test]
async fn without_a_right_to_the_default_exchange_only_a_delayed_request_is_refused() {
    let gated = Gated::new().await;
    let user = gated.vhost.user("").await;
    gated.vhost.permit(&user, "", "^later$", "").await;
    let mut bare = Bare::connect_as(&gated.gateway, &user, TUNING).await;
    bare.call(methods::select_transactions()).await.unwrap();
    bare.call(consume_replies(false)).await.unwrap();
    bare.publish(asking(later()));
    bare.call(commit()).await.unwrap();
    bare.publish(request("refused"));
    let close = bare.reply().await.unwrap_err();
    assert!(
        close.code == 403 && close.text.contains("amq.default"),
        "{close}"
    );
}
