//! These tests cover the numbers and the count of a client's channels.

use amq_protocol::protocol::{AMQPClass, basic, channel};

use super::bare_client::TUNING;
use super::*;

/// Opens a channel, and asserts that the answer comes on it.
pub async fn open(bare: &mut Bare, number: u16) {
    bare.send_on(number, methods::open_channel());
    let frame = bare.frame().await;
    let answer = methods::parse(&frame);
    let is_open = matches!(answer, AMQPClass::Channel(channel::AMQPMethod::OpenOk(_)));
    assert!(is_open && frame.channel == number, "{number}: {answer:?}");
}

#[tokio::test]
async fn any_number_works_and_only_the_count_is_limited() {
    let gated = Gated::new().await;
    let mut bare = gated.bare().await;
    bare.call(methods::select_confirms()).await.unwrap();
    let top = u16::MAX;
    let numbers = [top, top - 1, top - 3, top - 2, top - 4, 9, 2047];
    assert_eq!(numbers.len() + 1, usize::from(TUNING.channel_max));
    for number in numbers {
        open(&mut bare, number).await;
        // A new routing key makes the gateway use its control channel.
        let key = number.to_string();
        bare.publish(Message::to(&key).through("later").delay(HOUR_MS));
        let ack = bare.reply().await.unwrap();
        assert!(matches!(ack, AMQPClass::Basic(basic::AMQPMethod::Ack(_))));
    }
    for number in numbers {
        bare.send_on(number, methods::close_channel());
        assert_eq!(bare.frame().await.channel, number);
        open(&mut bare, number).await;
    }
    gated.assert_pending(numbers.len()).await;

    bare.send_on(2, methods::open_channel());
    let close = bare.reply().await.unwrap_err();
    let limit = "number of channels opened (8) has reached the negotiated channel_max (8)";
    assert!(close.code == 530 && close.text.contains(limit), "{close}");
}
