//! These tests cover the policy with which `convert` exempts xdelay's queues from the user's
//! policies.

use serde_json::{Value, json};

use super::{billing, convert};
use crate::support::*;

fn policy(name: &str, pattern: &str, priority: i32, definition: Value) -> Value {
    json!({
        "vhost": "/", "name": name, "pattern": pattern, "priority": priority,
        "definition": definition,
    })
}

/// Returns the policies that `convert` adds to the given policies.
async fn added(policies: &[Value]) -> Vec<Value> {
    let mut definitions = billing("/");
    definitions["policies"] = policies.into();
    let converted = convert(&definitions).await;
    assert_eq!(convert(&converted).await, converted);
    let all = converted["policies"].as_array().unwrap().iter();
    all.filter(|it| !policies.contains(it)).cloned().collect()
}

#[tokio::test]
async fn only_a_policy_that_does_harm_is_outranked() {
    let ttl = || json!({"message-ttl": 60_000});
    for (pattern, definition, is_harmful) in [
        (".*", ttl(), true),
        ("invoices$", ttl(), true),
        ("(?<!keep)$", ttl(), true),
        ("^invoices", ttl(), false),
        ("^(?!x-delayed)", ttl(), false),
        ("", json!({"expires": 60_000}), true),
        ("", json!({"max-length-bytes": 1_000_000}), true),
        ("", json!({"overflow": "reject-publish-dlx"}), true),
        ("", json!({"overflow": "reject-publish"}), false),
        ("", json!({"delivery-limit": 5}), true),
        ("", json!({"delivery-limit": -1}), false),
        ("", json!({"dead-letter-exchange": "amq.topic"}), false),
        ("", json!({"delayed-retry-type": "all"}), false),
        ("", json!({"queue-mode": "lazy", "max-length": 9}), false),
    ] {
        let policy = [policy("theirs", pattern, 0, definition)];
        assert_eq!(
            added(&policy).await.len(),
            usize::from(is_harmful),
            "{policy:?}"
        );
    }

    let harmless = |priority| policy("ours", "^x-", priority, json!({"target-group-size": 3}));
    let wide = || policy("wide", "", 5, ttl());
    assert_eq!(added(&[wide(), harmless(6)]).await.len(), 0);
    assert_eq!(added(&[wide(), harmless(5)]).await.len(), 1);
}

#[tokio::test]
async fn an_exemption_replaces_an_earlier_one_and_no_policy_of_the_user() {
    let wide = |priority| policy("wide", "", priority, json!({"max-length": 10}));
    let earlier = added(&[wide(0)]).await.remove(0);
    let later = added(&[wide(700), earlier.clone()]).await.remove(0);
    assert_eq!(later["name"], earlier["name"]);
    assert_eq!(later["priority"], 701);

    let namesake = policy("x-delayed", "^jobs", 0, json!({"max-length": 1}));
    assert_eq!(added(&[wide(0), namesake]).await[0]["name"], "x-delayed-2");
}

#[tokio::test]
async fn a_converted_front_obeys_neither_a_policy_nor_an_operator_policy() {
    let vhost = Vhost::new().await;
    let mut definitions = billing(&vhost.name);
    definitions["policies"] = json!([policy("short", ".*", 0, json!({"message-ttl": 1}))]);
    definitions["policies"][0]["vhost"] = vhost.name.as_str().into();
    definitions["parameters"] = json!([{
        "vhost": vhost.name, "component": "operator_policy", "name": "cap",
        "value": {"pattern": ".*", "priority": 0, "definition": {"max-length": 1}},
    }]);
    let converted = convert(&definitions).await;
    vhost.management.post("definitions", converted).await;

    let client = vhost.client().await;
    let message = |number| Message::to("").through("amq.fanout").number(number);
    client.send_all((0..5).map(message)).await;
    let path = format!("queues/{}/x-delayed.to.invoices", vhost.name);
    eventually("the front to be exempt", async || {
        let front = vhost.management.get(&path).await;
        front["effective_policy_definition"] == json!({"delivery-limit": i32::MAX})
    })
    .await;
    assert_eq!(client.depth("x-delayed.to.invoices").await, 5);
}
