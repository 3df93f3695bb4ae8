//! These tests put the gateway in front of a broker with no limit on channels, and with
//! recent-history exchanges.

use amq_protocol::protocol::{AMQPClass, basic, connection};
use tokio::sync::OnceCell;

use super::bare_client::TUNING;
use super::*;

pub async fn broker() -> &'static Broker {
    static BROKER: OnceCell<Broker> = OnceCell::const_new();
    let start = || {
        let setup = Broker::private().plugin("rabbitmq_recent_history_exchange");
        setup.config("channel_max = 0").start()
    };
    BROKER.get_or_init(start).await
}

async fn gated() -> Gated {
    let vhost = broker().await.vhost().await;
    Gated::start(&vhost, Sidecar::on(&vhost)).await
}

#[tokio::test]
async fn a_broker_with_no_limit_on_channels_works() {
    let gated = gated().await;
    for channel_max in [0, u16::MAX, 2047] {
        let tuning = connection::TuneOk {
            channel_max,
            ..TUNING
        };
        let mut bare = Bare::connect_as(&gated.gateway, &User::guest(), tuning).await;
        channels::open(&mut bare, u16::MAX).await;
        bare.call(methods::select_confirms()).await.unwrap();
        bare.publish(later().delay(HOUR_MS));
        let ack = bare.reply().await.unwrap();
        assert!(matches!(ack, AMQPClass::Basic(basic::AMQPMethod::Ack(_))));
    }
    gated.assert_pending(3).await;
}

#[tokio::test]
async fn a_recent_history_exchange_keeps_no_probe() {
    const HISTORY: &str = "x-recent-history";
    let gated = gated().await;
    let client = &gated.client;
    client.exchange("at", PLUGIN_TYPE, routing(HISTORY)).await;
    client.exchange("behind", HISTORY, table([])).await;
    let (options, arguments) = Default::default();
    let binding =
        client
            .channel
            .exchange_bind("behind".into(), "at".into(), "".into(), options, arguments);
    binding.await.unwrap();
    let mut inbox = client.consume("q").await;
    client.bind("q", "at", "").await;

    let plain = Message::to("q").through("at").delay(1).body("real");
    let signed = plain.clone().with(|it| it.with_user_id("guest".into()));
    client.send_all([plain, signed]).await;
    inbox.take(2).await;
    for exchange in ["at", "behind"] {
        let mut newcomer = client.inbox(exchange).await;
        client.bind(exchange, exchange, "").await;
        let marker = Message::to(exchange).through("").body("marker");
        client.send(marker).await;
        let history = newcomer.before("marker").await;
        let bodies = Vec::from_iter(history.iter().map(Arrival::text));
        assert_eq!(bodies, ["real", "real"], "{exchange}");
    }
}
