//! A broker imports what `convert` prints, or `convert` says why it would not.

use std::fs;

use serde_json::{Value, json};

use super::{billing, convert, migrate};
use crate::support::*;

#[tokio::test]
async fn mirroring_is_named_and_then_kept_or_dropped() {
    let vhost = Vhost::new().await;
    let mut definitions = billing(&vhost.name);
    definitions["policies"] = json!([
        {"vhost": vhost.name, "name": "two", "pattern": "^pay", "priority": 1,
            "definition": {"ha-mode": "exactly", "ha-params": 2}},
        {"vhost": vhost.name, "name": "rest", "pattern": "", "priority": 0,
            "definition": {"ha-mode": "all", "message-ttl": 60_000}},
    ]);
    let file = definitions.to_string();
    let undecided = migrate(&["convert", "-"], &file).await;
    for cause in [r#"policy "two""#, r#"policy "rest""#, "--mirroring drop"] {
        undecided.assert_refused(cause);
    }
    assert_eq!(undecided.stdout, "");

    let with = async |choice| -> Value {
        let outcome = migrate(&["convert", "-", "--mirroring", choice], &file).await;
        serde_json::from_str(&outcome.printed()).unwrap()
    };
    assert_eq!(with("keep").await["policies"], definitions["policies"]);
    let dropped = with("drop").await;
    let [rest, exemption] = &dropped["policies"].as_array().unwrap()[..] else {
        panic!("{dropped:#}");
    };
    assert_eq!(rest["definition"], json!({"message-ttl": 60_000}));
    assert_eq!(exemption["name"], "x-delayed");
    vhost.management.post("definitions", dropped).await;
}

#[tokio::test]
async fn what_a_broker_may_lack_is_named() {
    let with = async |change: fn(&mut Value)| {
        let mut definitions = billing("/");
        change(&mut definitions);
        migrate(&["convert", "-"], definitions.to_string()).await
    };
    let routing = with(|it| it["exchanges"][0]["arguments"]["x-delayed-type"] = "Topics".into());
    routing
        .await
        .assert_refused(r#"no exchange type "Topics"; did you mean "topic"?"#);
    let ordinary = with(|it| it["exchanges"][0]["type"] = "broadcast".into());
    ordinary
        .await
        .assert_refused(r#""invoices" in vhost "/": RabbitMQ has no exchange type"#);
    let empty = with(|it| it["policies"] = json!([{"name": "blank", "definition": {}}]));
    empty
        .await
        .assert_refused(r#""blank" has an empty definition"#);
    let quoted = with(|it| {
        it["policies"] = json!([{"name": "p", "priority": "1", "definition": {"expires": "9"}}]);
    });
    let quoted = quoted.await;
    quoted.assert_refused(r#"a whole number for "expires""#);
    quoted.assert_refused("a number for its priority");

    let noted = with(|it| {
        it["exchanges"][0]["arguments"]["x-delayed-type"] = "x-random".into();
        it["policies"] = json!([{"name": "typo", "definition": {"mesage-ttl": 1}}]);
        it["bindings"][0]["source"] = "inner".into();
    });
    let noted = noted.await;
    for note in [
        r#"type "x-random""#,
        r#"key "mesage-ttl""#,
        r#"needs exchange "inner""#,
    ] {
        assert!(noted.succeeded && noted.stderr.contains(note), "{noted:?}");
    }
}

#[tokio::test]
async fn a_folder_is_read_as_the_broker_reads_it() {
    let folder = scratch_dir();
    let run = async || migrate(&["convert", folder.path().to_str().unwrap()], "").await;
    fs::create_dir(folder.path().join("..data")).unwrap();
    run().await.assert_refused("has no file");

    let mut whole = billing("/");
    let policy = |length| json!([{"vhost": "/", "name": "p", "pattern": "^q", "definition": {"max-length": length}}]);
    whole["policies"] = policy(2);
    whole["global_parameters"] = json!([{"name": "cluster_name", "value": "billing"}]);
    let mut redefined = whole["exchanges"].clone();
    redefined[0]["arguments"]["x-delayed-type"] = "topic".into();
    for (name, part) in [
        (
            "2.json",
            json!({"exchanges": redefined, "bindings": whole["bindings"], "policies": policy(2)}),
        ),
        (
            "1.json",
            json!({"exchanges": whole["exchanges"], "policies": policy(1)}),
        ),
        (
            "3.json",
            json!({"global_parameters": whole["global_parameters"]}),
        ),
    ] {
        fs::write(folder.path().join(name), part.to_string()).unwrap();
    }
    let merged: Value = serde_json::from_str(&run().await.printed()).unwrap();
    assert_eq!(merged, convert(&whole).await);

    fs::write(folder.path().join("notes.txt"), "ask the billing team").unwrap();
    run().await.assert_refused("notes.txt\": it is not JSON");
}

#[tokio::test]
async fn a_front_of_the_last_release_gets_the_current_arguments() {
    let current = convert(&billing("/")).await;
    let mut outdated = current.clone();
    let arguments = outdated["queues"][0]["arguments"].as_object_mut().unwrap();
    arguments.remove("x-delayed-retry-min").unwrap();
    assert_eq!(convert(&outdated).await, current);
}

#[tokio::test]
async fn an_export_from_beside_a_running_sidecar_can_be_imported() {
    let (old, new) = (Rig::new().await, Vhost::new().await);
    let path = |vhost: &Vhost| format!("definitions/{}", vhost.name);
    let mut export = old.vhost.management.get(&path(&old.vhost)).await;
    // `rabbitmqctl export_definitions` differs from the management API of RabbitMQ 4.2 in these two ways.
    let exchanges = export["exchanges"].as_array_mut().unwrap();
    exchanges.retain(|it| it["internal"] != true);
    export["bindings"].as_array_mut().unwrap().push(json!({
        "source": "x-delayed.held.route", "destination": "x-delayed.probe.1",
        "destination_type": "queue", "routing_key": "", "arguments": {},
    }));
    new.management
        .post(&path(&new), convert(&export).await)
        .await;
    let exchange = format!("exchanges/{}/x-delayed.retry", new.name);
    assert_eq!(new.management.get(&exchange).await["internal"], true);

    let mut rig = Rig::start(&new, Sidecar::on(&new)).await;
    rig.client.send(Message::to("q").delay(1)).await;
    rig.inbox.next().await.assert_not_early();
}
