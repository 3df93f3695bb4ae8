//! An intercepted message goes back to the queue that it came from, whatever its consumer sends
//! next.

use amq_protocol::protocol::{AMQPClass, basic, channel, queue};

use super::*;

fn get(queue: &str) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Get(basic::Get {
        queue: queue.into(),
        no_ack: true,
    }))
}

/// Returns the method with no-wait set.
fn consume(queue: &str, tag: &str) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Consume(basic::Consume {
        queue: queue.into(),
        consumer_tag: tag.into(),
        no_ack: true,
        nowait: true,
        ..Default::default()
    }))
}

/// Returns the method with no-wait set.
fn cancel() -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Cancel(basic::Cancel {
        consumer_tag: "tag".into(),
        nowait: true,
    }))
}

/// Returns the method with no-wait set.
fn look_up(queue: &str) -> AMQPClass {
    AMQPClass::Queue(queue::AMQPMethod::Declare(queue::Declare {
        queue: queue.into(),
        passive: true,
        nowait: true,
        ..Default::default()
    }))
}

/// Sends the methods in one write, while a message that bypassed the gateway waits in `q`.
async fn assert_it_stays_in_its_queue(sequence: Vec<AMQPClass>) {
    let gated = Gated::new().await;
    gated.direct.queue("other", FieldTable::default()).await;
    gated.direct.send(later().delay(300)).await;
    let mut bare = gated.bare().await;
    sequence.into_iter().for_each(|method| bare.send(method));
    bare.flush().await;
    gated.sidecar.await_metric("xdelay_released_total", 1).await;
    assert_eq!(gated.direct.depth("other").await, 0);
}

#[tokio::test]
async fn a_later_declare_does_not_change_what_an_empty_name_meant() {
    assert_it_stays_in_its_queue(vec![look_up("q"), get(""), look_up("other")]).await;
}

#[tokio::test]
async fn a_tag_means_its_old_queue_until_the_broker_has_cancelled_it() {
    // Nothing is consumed in the end, so that a message in the wrong queue stays there.
    let sequence = vec![
        consume("q", "tag"),
        cancel(),
        consume("other", "tag"),
        cancel(),
    ];
    assert_it_stays_in_its_queue(sequence).await;
}

#[tokio::test]
async fn a_client_cannot_answer_its_own_close_and_start_the_channel_anew() {
    let close = AMQPClass::Channel(channel::AMQPMethod::Close(Default::default()));
    let (answer, open) = (methods::channel_closed(), methods::open_channel());
    assert_it_stays_in_its_queue(vec![get("q"), close, answer, open, get("other")]).await;
}

#[tokio::test]
async fn a_consumer_with_no_wait_and_no_tag_gets_nothing_early_and_no_reply() {
    let gated = Gated::new().await;
    gated.direct.send(later().delay(HOUR_MS)).await;
    gated.direct.send(later().body("due")).await;
    let mut bare = gated.bare().await;
    for method in [cancel(), look_up("q"), consume("", "")] {
        bare.send(method);
    }
    assert_eq!(bare.delivery().await.1, "due");
}
