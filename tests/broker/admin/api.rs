//! These tests cover the HTTP API, its token and its OpenAPI description.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::{ONE_ATTEMPT, fields, named};
use crate::support::*;

/// This time is 2035-01-01T00:00:00Z.
const FAR_MS: i64 = 2_051_222_400_000;

#[tokio::test]
async fn the_token_is_made_once_kept_private_and_can_be_given() {
    let mut rig = Rig::new().await;
    let made = rig.sidecar.token();
    let file = rig.sidecar.setup.data_dir.join("admin-token");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    rig.sidecar.restart().await;
    assert_eq!(rig.sidecar.token(), made);

    let url = rig.sidecar.url("/api/v1/status");
    let status = async |header: &str| {
        request("GET", &url, Some(header), None)
            .await
            .unwrap()
            .status
    };
    assert_eq!(status(&format!("bearer  {made} ")).await, 200);
    for wrong in ["Bearer", "Bearer ", &format!("Bearer {made}0"), &made] {
        assert_eq!(status(wrong).await, 401, "{wrong:?}");
    }

    let folder = scratch_dir();
    let given = folder.path().join("token");
    std::fs::write(&given, "\u{feff}s3cret-given\r\n").unwrap();
    let variable = ("XDELAY_ADMIN_TOKEN_FILE".into(), given.into());
    rig.sidecar.setup.env.push(variable);
    rig.sidecar.restart().await;
    assert_eq!(status("Bearer s3cret-given").await, 200);
    assert!(rig.sidecar.refusal(&["status"]).await.contains("token"));
    let mut remote = xdelay();
    remote.args(["status", "--url", &rig.sidecar.url("/")]);
    let told = output_of(remote.env("XDELAY_ADMIN_TOKEN", "s3cret-given")).await;
    assert!(told.contains("is ready"), "{told}");
    let logs = rig.sidecar.logs();
    assert!(!logs.contains(&made) && !logs.contains("s3cret"), "{logs}");
}

#[tokio::test]
async fn one_message_is_shown_moved_and_cancelled() {
    let mut rig = Rig::new().await;
    let message = named("a", HOUR_MS)
        .body([0xff, 0])
        .header("n", 7)
        .with(|it| it.with_content_type("image/png".into()));
    rig.schedule([message, named("b", 2 * HOUR_MS)]).await;
    let sidecar = &rig.sidecar;
    let listed = sidecar.pending("").await;
    let [a, b] = [0, 1].map(|it| format!("messages/{}", fields(&listed, "receipt")[it]));

    let shown = sidecar.api("GET", &a, None).await.json();
    assert_eq!(
        (&shown["body"], &shown["body_base64"]),
        (&Value::Null, &json!("/wA="))
    );
    assert_eq!(shown["headers"]["n"], 7);
    assert_eq!(
        shown["properties"],
        json!({ "content_type": "image/png", "delivery_mode": 2 })
    );

    let patch = async |call, due| {
        sidecar
            .api("PATCH", call, Some(json!({ "due": due })))
            .await
    };
    for due in [
        json!("2035-01-01 01:00:00 +01:00"),
        json!(FAR_MS),
        json!(FAR_MS / 1000),
    ] {
        assert_eq!(
            patch(&a, due).await.json()["due"],
            "2035-01-01T00:00:00.000Z"
        );
    }
    for due in [
        "2035-01-01T00:00:00",
        "09:00:00",
        "2035",
        "60000",
        "",
        "9000-01-01T00:00:00Z",
    ] {
        assert_eq!(patch(&a, json!(due)).await.status, 400, "{due:?}");
    }
    assert_eq!(fields(&sidecar.pending("").await, "id"), ["b", "a"]);

    assert_eq!(
        sidecar.api("DELETE", &a, None).await.json()["outcome"],
        "cancelled"
    );
    assert_eq!(sidecar.api("DELETE", &a, None).await.status, 404);
    assert_eq!(sidecar.api("GET", &a, None).await.status, 404);
    assert_eq!(patch(&a, json!("now")).await.status, 404);
    let earliest_ms = now_ms() + 200;
    assert_eq!(patch(&b, json!("200ms")).await.status, 200);
    let moved = rig.inbox.next().await;
    moved.assert_not_before(earliest_ms);
    assert!(b.ends_with(moved.header_text("x-delayed-receipt")));
}

#[tokio::test]
async fn pages_follow_each_other_by_due_time_under_every_filter() {
    const COUNT: i64 = 2400;
    let rig = Rig::new().await;
    let message = |number: i64| {
        let key = if number % 1100 == 0 { "rare" } else { "q" };
        named(&number.to_string(), 0)
            .until(FAR_MS - number)
            .target(["", "odd"][number as usize % 2])
            .header("x-delay-routing-key", text(key))
    };
    rig.schedule((0..COUNT).map(message)).await;
    let all = async |query: &str| {
        let (mut numbers, mut cursor) = (Vec::<i64>::new(), String::new());
        loop {
            let call = format!("messages?{query}&cursor={cursor}");
            let page = rig.sidecar.api("GET", &call, None).await.json();
            let ids = fields(page["messages"].as_array().unwrap(), "id");
            numbers.extend(ids.iter().map(|id| id.parse::<i64>().unwrap()));
            match page["next"].as_str() {
                Some(next) => cursor = next.into(),
                None => return numbers,
            }
        }
    };
    assert_eq!(
        all("limit=700&vhost=&id=").await,
        Vec::from_iter((0..COUNT).rev())
    );
    assert_eq!(all("routing_key=rare&limit=1").await, [2200, 1100, 0]);
    let window = format!("due_after={}&due_before={}", FAR_MS - 5, FAR_MS - 1);
    assert_eq!(all(&format!("{window}&limit=3")).await, [5, 4, 3, 2]);
    assert_eq!(all(&format!("{window}&exchange=odd")).await, [5, 3]);
    assert_eq!(all(&format!("{window}&exchange=")).await, [4, 2]);
    assert_eq!(all(&format!("{window}&exchange=amq.default")).await, [4, 2]);
    assert_eq!(all("id=7").await, [7]);
    for nothing in [
        "id=7&exchange=",
        "id=7&routing_key=rare",
        "id=7&due_before=now",
        "vhost=x",
    ] {
        assert_eq!(all(nothing).await, [0; 0], "{nothing}");
    }
}

#[tokio::test]
async fn a_slip_in_a_call_changes_nothing_and_is_named() {
    let rig = Rig::new().await;
    rig.schedule([named("a", HOUR_MS)]).await;
    for (method, call, told) in [
        ("POST", "purge", "all=true"),
        ("POST", "purge?all=false", "all=true"),
        ("POST", "purge?all=true&exchnage=x", "exchnage"),
        ("POST", "purge?all=true&id=", "id is"),
        ("POST", "purge?all=true&dry_run=maybe", "dry_run is"),
        ("POST", "cancel?id=b&id=a", "twice"),
        ("POST", "release?due_before=tomorrow", "RFC 3339"),
        ("POST", "reschedule?id=a", "give due"),
        ("POST", "pause?vhost=x", "exchange"),
        ("POST", "dead/replay", "all=true"),
        ("DELETE", "messages?exchange=", "give id"),
        ("GET", "export?vhost=", "no parameter"),
        ("GET", "messages?limit=0", "limit is"),
        ("GET", "messages?cursor=x", "cursor is"),
    ] {
        let response = rig.sidecar.api(method, call, None).await;
        assert_eq!(response.status, 400, "{call}: {response:?}");
        assert!(response.body.contains(told), "{call}: {response:?}");
    }
    assert_eq!(
        rig.sidecar.pending("due_after=30m").await[0]["state"],
        "waiting"
    );
}

#[tokio::test]
async fn every_described_call_needs_the_token_and_answers_as_described() {
    let rig = Rig::with(ONE_ATTEMPT).await;
    let sidecar = &rig.sidecar;
    rig.schedule([named("dead", 0).target("missing")]).await;
    rig.await_dead_letters(1).await;
    let description = sidecar.api("GET", "openapi.json", None).await.json();
    let mut calls = 0;
    for (path, methods) in description["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            rig.schedule([named("a", HOUR_MS)]).await;
            let pending = sidecar.pending("id=a").await;
            let call = path.replace("{receipt}", fields(&pending, "receipt")[0]);
            let (call, policy) = (call.replace("{name}", "a"), json!({ "spread": 0 }));
            sidecar.set_policy("a", policy.clone()).await;
            let (method, call) = (
                method.to_uppercase(),
                call.strip_prefix("/api/v1/").unwrap(),
            );
            let (query, body) = match (&*method, call) {
                ("PATCH", _) => ("", Some(json!({ "due": "2h" }))),
                ("PUT", _) => ("", Some(policy)),
                ("POST", "messages") => ("", Some(json!({ "routing_key": "q", "body": "" }))),
                (_, "import") => ("", Some(json!({ "xdelay_export": 1 }))),
                (_, "reschedule") => ("?id=a&due=2h", None),
                (_, "messages") => ("?id=a", None),
                (_, "cancel" | "purge" | "release" | "dead/replay") => ("?all&dry_run", None),
                _ => ("", None),
            };
            let call = format!("{call}{query}");
            let url = sidecar.url(&format!("/api/v1/{call}"));
            let unsigned = request(&method, &url, None, None).await.unwrap();
            assert_eq!(unsigned.status, 401, "{method} {call}");
            let response = sidecar.api(&method, &call, body).await;
            assert!(response.status < 300, "{method} {call}: {response:?}");
            let described = &operation["responses"][response.status.to_string()];
            let described = &resolve(&description, described)["content"];
            if let Some(schema) = described["application/json"].get("schema") {
                assert_fits(&description, schema, &response.json());
                calls += 1;
            }
        }
    }
    assert_eq!(calls, 21);
}

fn resolve<'a>(description: &'a Value, part: &'a Value) -> &'a Value {
    let reference = part["$ref"].as_str();
    reference.map_or(part, |it| description.pointer(&it[1..]).unwrap())
}

/// Checks the types, and that the fields are the described ones. Only a policy leaves some out.
fn assert_fits(description: &Value, schema: &Value, value: &Value) {
    // An optional object is described as one of null and that object.
    let choices = schema["oneOf"].as_array().into_iter().flatten();
    let mut fitting = choices.filter(|choice| (choice["type"] == "null") == value.is_null());
    let schema = resolve(description, fitting.next().unwrap_or(schema));
    // A value of a policy may have any type.
    if schema.get("type").or(schema.get("allOf")).is_none() {
        return;
    }
    let parts = schema["allOf"]
        .as_array()
        .map_or(std::slice::from_ref(schema), |it| it);
    let parts = Vec::from_iter(parts.iter().map(|part| resolve(description, part)));
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    assert!(
        parts[0]["type"].to_string().contains(kind),
        "{value} is not {schema}"
    );
    for item in value.as_array().into_iter().flatten() {
        assert_fits(description, &schema["items"], item);
    }
    let described = parts
        .iter()
        .filter_map(|part| part["properties"].as_object());
    let described = Vec::from_iter(described.flatten());
    if let (Some(object), [_, ..]) = (value.as_object(), &described[..]) {
        let names = BTreeSet::from_iter(described.iter().map(|(name, _)| *name));
        let given = BTreeSet::from_iter(object.keys());
        let is_policy = names.contains(&String::from("retry_jitter"));
        assert!(
            given == names || (is_policy && given.is_subset(&names)),
            "{given:?} for {names:?}"
        );
        for (name, schema) in described.into_iter().filter(|it| given.contains(it.0)) {
            assert_fits(description, schema, &object[name]);
        }
    }
}
