//! These tests check that the gateway answers declarations as the plugin does.

use super::test_connection::*;
use crate::support::*;

fn without_a_usable_type() -> [Declare; 6] {
    [
        Declare::ordinary(DELAYED),
        Declare::ordinary(DELAYED).argument("x-delayed-type", 1),
        Declare::delayed(DELAYED),
        Declare::delayed("unheard-of"),
        Declare::delayed("Direct"),
        Declare::delayed(""),
    ]
}

#[tokio::test]
async fn a_first_declaration_needs_a_routing_type() {
    for declare in without_a_usable_type() {
        let case = Case::new().await;
        let refusal = case.declare(declare.clone()).await;
        if refusal == Err(503) {
            // The broker closes the connection when it does not know an exchange type.
            assert_eq!(Broker::shared().await.version().await, (3, 10));
            continue;
        }
        assert_eq!(refusal, Err(406), "{declare:?}");
        assert_eq!(case.declare(Declare::passive(DELAYED)).await, Err(404));
    }
}

#[tokio::test]
async fn a_later_declaration_with_any_routing_type_changes_nothing() {
    let (case, mut inbox) = Case::routed("direct").await;
    let other = Declare::delayed("fanout");
    for declare in without_a_usable_type().into_iter().chain([other]) {
        assert_eq!(case.declare(declare.clone()).await, Ok(()), "{declare:?}");
    }
    let mut unbound = case.message(1);
    unbound.routing_key = "a fanout would route this".into();
    case.client.send(unbound).await;
    case.assert_delays(&mut inbox, case.message(DELAY_MS)).await;
}

#[tokio::test]
async fn a_later_declaration_must_agree_on_everything_else() {
    let (case, mut inbox) = Case::routed("direct").await;
    for routing in ["direct", "fanout"] {
        let same = || Declare::delayed(routing);
        for declare in [
            same().with(|options| options.durable = false),
            same().with(|options| options.auto_delete = true),
            same().with(|options| options.internal = true),
            same().argument("alternate-exchange", text("elsewhere")),
        ] {
            assert_eq!(case.declare(declare.clone()).await, Err(406), "{declare:?}");
        }
    }
    assert_eq!(case.declare(Declare::ordinary("fanout")).await, Err(406));
    case.assert_delays(&mut inbox, case.message(DELAY_MS)).await;
}

#[tokio::test]
async fn a_passive_declaration_finds_the_exchange_by_name_alone() {
    let (case, mut inbox) = Case::routed("direct").await;
    for kind in [DELAYED, "direct", "fanout", ""] {
        assert_eq!(case.declare(Declare::passive(kind)).await, Ok(()), "{kind}");
    }
    case.assert_delays(&mut inbox, case.message(DELAY_MS)).await;
}

#[tokio::test]
async fn an_ordinary_exchange_ignores_the_delay() {
    let case = Case::new().await;
    case.declare(Declare::ordinary("direct")).await.unwrap();
    case.declare(Declare::passive(DELAYED)).await.unwrap();
    let mut inbox = case.inbox(KEY).await;
    case.client.send(case.message(HOUR_MS)).await;
    assert_eq!(delay_header(&inbox.next().await), HOUR_MS);
}

#[tokio::test]
async fn a_publish_straight_after_a_no_wait_declaration_is_delayed() {
    let case = Case::new().await;
    let declare = Declare::delayed("direct").with(|options| options.nowait = true);
    let channel = &case.client.channel;
    declare.on(channel, &case.exchange).await.unwrap();
    // A message that is not delayed would be dropped here, because nothing is bound yet.
    let sent_ms = now_ms();
    case.client.send(case.message(2000)).await;
    let arrival = case.inbox(KEY).await.next().await;
    assert!(arrival.at_ms() - sent_ms >= 2000);
}

#[tokio::test]
async fn an_auto_deleted_exchange_leaves_nothing_behind() {
    let case = Case::new().await;
    let auto_delete = |declare: Declare| declare.with(|options| options.auto_delete = true);
    for routing in ["direct", "fanout"] {
        let declare = auto_delete(Declare::delayed(routing));
        case.declare(declare).await.unwrap();
        let mut inbox = case.inbox(KEY).await;
        case.assert_delays(&mut inbox, case.message(DELAY_MS)).await;
        case.client.delete_queue(&case.name(KEY)).await;
        let gone = async || case.declare(Declare::passive(DELAYED)).await == Err(404);
        eventually("the exchange to go", gone).await;
        let untyped = auto_delete(Declare::ordinary(DELAYED));
        assert_eq!(case.declare(untyped).await, Err(406));
    }
    case.declare(Declare::ordinary("fanout")).await.unwrap();
    let mut inbox = case.inbox(KEY).await;
    case.client.send(case.message(HOUR_MS)).await;
    assert_eq!(delay_header(&inbox.next().await), HOUR_MS);
}

#[tokio::test]
async fn a_missing_or_internal_exchange_refuses_the_publish() {
    let (case, mut inbox) = Case::routed("direct").await;
    case.assert_delays(&mut inbox, case.message(DELAY_MS)).await;
    case.client.delete_exchange(&case.exchange).await;
    let fate = case.fate(&mut inbox, case.message(HOUR_MS)).await;
    assert_eq!(fate, Fate::Closed(404));

    let internal = Declare::delayed("direct").with(|options| options.internal = true);
    case.declare(internal).await.unwrap();
    let fate = case.fate(&mut inbox, case.message(HOUR_MS)).await;
    assert_eq!(fate, Fate::Closed(403));
}

#[tokio::test]
async fn pending_messages_outlive_their_exchange() {
    let (case, mut inbox) = Case::routed("direct").await;
    let sent_ms = now_ms();
    case.client.send(case.message(2000)).await;
    case.client.delete_exchange(&case.exchange).await;
    case.declare(Declare::delayed("direct")).await.unwrap();
    case.client.bind(&case.name(KEY), &case.exchange, KEY).await;
    assert!(inbox.next().await.at_ms() - sent_ms >= 2000);
}
