//! These tests publish to a delayed exchange over the broker's other protocols, and by a shovel.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use xdelay::amqp::v1::Field::{Binary, Bool, List};
use xdelay::amqp::v1::kind;

use super::*;

const DELAY_MS: i64 = 700;

#[tokio::test]
async fn stomp_mqtt_amqp_1_0_http_and_a_shovel_are_delayed() {
    let [stomp, mqtt] = [(); 2].map(|()| free_port());
    let broker = Broker::private().shim().config(&format!(
        "stomp.listeners.tcp.1 = 127.0.0.1:{stomp}\nmqtt.listeners.tcp.1 = 127.0.0.1:{mqtt}"
    ));
    let plugins = [
        "rabbitmq_stomp",
        "rabbitmq_mqtt",
        "rabbitmq_shovel",
        "rabbitmq_amqp1_0",
    ];
    let broker = plugins
        .into_iter()
        .fold(broker, BrokerSetup::plugin)
        .start()
        .await;
    let ShimRig { vhost, client, .. } = &ShimRig::on(&broker, |setup| setup).await;
    let mut inbox = orders(client).await;
    let mut check = async |sent_ms: i64, body: &str| {
        let arrival = inbox.next().await;
        assert_eq!(arrival.text(), body);
        arrival.assert_not_before(sent_ms + DELAY_MS);
        let names = arrival.header_names();
        assert!(!names.contains(&"x-delayed-published") && !names.contains(&"x-delayed-routed"));
    };

    let (mut socket, sent_ms) = (connect(stomp).await, now_ms());
    let frames = format!(
        "CONNECT\nlogin:guest\npasscode:guest\nhost:{}\n\n\0\
         SEND\ndestination:/exchange/{EXCHANGE}/{KEY}\nx-delay:{DELAY_MS}\n\nstomp\0",
        vhost.name
    );
    socket.write_all(frames.as_bytes()).await.unwrap();
    check(sent_ms, "stomp").await;

    let binding = json!({"routing_key": KEY});
    let path = format!("bindings/{}/e/amq.topic/e/{EXCHANGE}", vhost.name);
    vhost.management.post(&path, binding).await;
    let sent_ms = now_ms();
    let _socket = publish_over_mqtt(mqtt, vhost).await;
    check(sent_ms, "mqtt").await;

    // The delay is a message annotation first, and then an application property.
    // RabbitMQ 3.13 shows an exchange only the latter, and only with this setting.
    let sections = [(0x72, 0xa3), (0x74, 0xa1)];
    let (address, sections) = if broker.version().await >= (4, 0) {
        (format!("/exchanges/{EXCHANGE}/{KEY}"), &sections[..])
    } else {
        let setting = "rabbitmq_amqp1_0, convert_app_props_to_amqp091_headers, true";
        let expression = format!("application:set_env({setting}).");
        broker.ctl(&["eval", &expression]).await;
        (format!("/exchange/{EXCHANGE}/{KEY}"), &sections[1..])
    };
    for &(section, key_type) in sections {
        let mut message = Vec::new();
        List(kind::HEADER, &[Bool(true)]).put(&mut message);
        message.extend([0, 0x53, section, 0xc1, 19, 2, key_type, 7]);
        message.extend([&b"x-delay\x81"[..], &DELAY_MS.to_be_bytes()].concat());
        message.extend([0, 0x53, 0x75]);
        Binary(b"amqp 1.0").put(&mut message);
        let sent_ms = now_ms();
        send_over_amqp_1_0(vhost, &address, &message).await;
        check(sent_ms, "amqp 1.0").await;
    }

    let message = json!({
        "routing_key": KEY, "payload": "http", "payload_encoding": "string",
        "properties": {"headers": {"x-delay": DELAY_MS}},
    });
    let (path, sent_ms) = (
        format!("exchanges/{}/{EXCHANGE}/publish", vhost.name),
        now_ms(),
    );
    vhost.management.post(&path, message).await;
    check(sent_ms, "http").await;

    // A shovel's message has waited in its source for longer than its delay.
    let is_local_known = broker.version().await >= (4, 2);
    for protocol in ["amqp091", "local"]
        .into_iter()
        .take(1 + usize::from(is_local_known))
    {
        client.queue(protocol, table([])).await;
        client
            .send(
                Message::to(protocol)
                    .through("")
                    .delay(DELAY_MS)
                    .body(protocol),
            )
            .await;
        sleep_until_ms(now_ms() + 2 * DELAY_MS).await;
        let uri = format!("amqp:///{}", vhost.name);
        let shovel = json!({"value": {
            "src-protocol": protocol, "src-uri": uri, "src-queue": protocol,
            "dest-protocol": protocol, "dest-uri": uri,
            "dest-exchange": EXCHANGE, "dest-exchange-key": KEY,
        }});
        let (path, sent_ms) = (
            format!("parameters/shovel/{}/{protocol}", vhost.name),
            now_ms(),
        );
        vhost.management.put(&path, shovel).await;
        check(sent_ms, protocol).await;
    }
}

async fn connect(port: u16) -> TcpStream {
    let connects = async || TcpStream::connect(("127.0.0.1", port)).await;
    eventually("a listener", async || connects().await.is_ok()).await;
    connects().await.unwrap()
}

/// Publishes with MQTT 5, and the delay as a user property.
async fn publish_over_mqtt(port: u16, vhost: &Vhost) -> TcpStream {
    let string = |text: &str| [&[0, text.len() as u8], text.as_bytes()].concat();
    let packet = |kind: u8, body: Vec<u8>| [vec![kind, body.len() as u8], body].concat();
    let mut socket = connect(port).await;
    let (version, with_login_and_clean_start, no_keep_alive_or_properties) = (5, 0xc2, vec![0; 3]);
    let login = [
        string("MQTT"),
        vec![version, with_login_and_clean_start],
        no_keep_alive_or_properties,
        string("client"),
        string(&format!("{}:guest", vhost.name)),
        string("guest"),
    ];
    socket
        .write_all(&packet(0x10, login.concat()))
        .await
        .unwrap();
    let mut accepted = [0; 4];
    within("CONNACK", socket.read_exact(&mut accepted))
        .await
        .unwrap();
    assert_eq!((accepted[0], accepted[3]), (0x20, 0));
    let property = [vec![0x26], string("x-delay"), string(&DELAY_MS.to_string())].concat();
    let publish = [
        string(KEY),
        vec![property.len() as u8],
        property,
        b"mqtt".into(),
    ];
    socket
        .write_all(&packet(0x30, publish.concat()))
        .await
        .unwrap();
    socket
}
