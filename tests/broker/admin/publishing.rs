//! These tests cover `POST /messages`.

use lapin::types::AMQPValue;
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_posted_message_is_durable_persistent_and_arrives_as_described() {
    let mut rig = Rig::new().await;
    rig.fanout("orders").await;
    rig.sidecar.ask(&["pause"]).await;
    let sent_ms = now_ms();
    let batch = json!([
        {
            "exchange": "orders", "routing_key": "close", "body": "größe \"1\"", "delay": "0.3s",
            "id": 42, "group": "customer-7", "headers": {"tries": 2, "tags": ["a"]},
            "properties": {"messageId": "m", "priority": 3, "expiration": 600_000},
        },
        {"exchange": "orders", "body": {"total": 1.5}, "delay": 301},
        {"exchange": "orders", "body_base64": "AP8\n", "delay": " 302 ", "properties": {"delivery_mode": 1}},
    ]);
    let response = rig.sidecar.api("POST", "messages", Some(batch)).await;
    assert_eq!(response.status, 201, "{response:?}");
    rig.sidecar.restart().await;
    rig.sidecar.ask(&["resume"]).await;

    let arrivals = rig.inbox.take(3).await;
    for (arrival, answer) in arrivals.iter().zip(response.json().as_array().unwrap()) {
        assert_eq!(answer["receipt"], arrival.header_text("x-delayed-receipt"));
        assert_eq!(answer["due"], arrival.header_text("x-delayed-due"));
        arrival.assert_not_before(sent_ms + 300);
    }
    let [text, object, bytes] = &arrivals[..] else {
        unreachable!()
    };
    assert_eq!((text.text(), &*text.routing_key), ("größe \"1\"", "close"));
    assert_eq!(
        ["x-delayed-id", "x-delayed-group"].map(|it| text.header_text(it)),
        ["42", "customer-7"]
    );
    assert_eq!(text.header("tries"), Some(&AMQPValue::LongInt(2)));
    assert_eq!(text.header("x-delay"), Some(&AMQPValue::LongInt(-300)));
    assert_eq!(text.properties.message_id(), &Some("m".into()));
    assert_eq!(
        (text.properties.priority(), text.properties.delivery_mode()),
        (&Some(3), &Some(2))
    );
    assert_eq!(object.text(), r#"{"total":1.5}"#);
    assert_eq!(
        object.properties.content_type(),
        &Some("application/json".into())
    );
    assert_eq!(
        (&bytes.body[..], bytes.properties.delivery_mode()),
        (&[0, 255][..], &Some(1))
    );
}

#[tokio::test]
async fn one_bad_message_refuses_all_by_its_index_and_names_the_cause() {
    let rig = Rig::new().await;
    let good = json!({"routing_key": "q", "body": "", "delay": "1h"});
    for (change, status, cause) in [
        (json!({"dealy": 1}), 400, "dealy"),
        (json!({"delay": "1M"}), 400, "months"),
        (json!({"until": "2030-01-01T00:00:00Z"}), 400, "not both"),
        (json!({"body": null}), 400, "give body"),
        (json!({"body": null, "body_base64": "!"}), 400, "not base64"),
        (json!({"routing_key": null}), 400, "give exchange"),
        (json!({"routing_key": 5}), 400, "routing_key"),
        (json!({"routing_key": "x".repeat(256)}), 400, "255 bytes"),
        (json!({"routing_key": "x-delayed"}), 400, "own"),
        (json!({"repeat": "@daily"}), 400, "needs x-delay-id"),
        (
            json!({"repeat": "@daily", "id": 1, "timezone": "Mars"}),
            400,
            "time zone",
        ),
        (json!({"headers": {"x-delay-cancel": 1}}), 400, "DELETE"),
        (json!({"headers": {"X-Delay": 5}}), 400, "another value"),
        (
            json!({"headers": {"large": "x".repeat(140_000)}}),
            400,
            "frame",
        ),
        (json!({"properties": {"priority": 256}}), 400, "priority"),
        (
            json!({"properties": {"expiration": "soon"}}),
            400,
            "expiration",
        ),
        (json!({"properties": {"colour": 1}}), 400, "content_type"),
        (json!({"exchange": "missing"}), 404, "no exchange"),
        (json!({"vhost": "missing"}), 404, "vhost"),
    ] {
        let mut bad = good.clone();
        bad.as_object_mut()
            .unwrap()
            .extend(change.as_object().unwrap().clone());
        let response = rig
            .sidecar
            .api("POST", "messages", Some(json!([good, bad])))
            .await;
        let error = response.json()["error"].to_string();
        assert!(
            error.contains("index 1") && error.contains(cause),
            "{error}"
        );
        assert_eq!(response.status, status, "{error}");
    }
    let too_large = json!({"routing_key": "q", "body": "x".repeat(25 << 20)});
    for (request, status) in [
        (json!("text"), 400),
        (json!(vec![good; 10_001]), 400),
        (too_large, 413),
        (json!([]), 201),
    ] {
        assert_eq!(
            rig.sidecar
                .api("POST", "messages", Some(request))
                .await
                .status,
            status
        );
    }
    assert_eq!(rig.sidecar.metric("xdelay_pending_messages").await, 0.0);
}

#[tokio::test]
async fn messages_are_taken_while_the_broker_is_away() {
    let vhost = Vhost::new().await;
    let sidecar = Sidecar::on(&vhost.via(free_port())).spawn();
    sidecar.await_log("xdelay started").await;
    let message = json!({"exchange": "orders", "body": "x".repeat(1 << 20)});
    assert_eq!(
        sidecar.api("POST", "messages", Some(message)).await.status,
        201
    );
    assert_eq!(sidecar.pending("").await[0]["body_bytes"], 1 << 20);
}
