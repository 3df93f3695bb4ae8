//! These tests cover `xdelay migrate report` and `convert`.

use std::fs;

use serde_json::{Value, json};

use super::{SHOP, assert_bypasses_delay, broker_with_shovels, migrate};
use crate::support::{Client, Sidecar, Vhost, scratch_dir, table, text};

fn shop_with(change: impl FnOnce(&mut Value)) -> String {
    let mut shop = serde_json::from_str(SHOP).unwrap();
    change(&mut shop);
    shop.to_string()
}

#[tokio::test]
async fn the_report_names_all_that_touches_each_exchange() {
    let expected = r#"exchange "orders" in vhost "/" (direct) needs the plugin or the shim
  routes "timeout" to queue "q"
  matches policy "catch"
  without the shim: the binding from exchange "events" moves to the front
  without the shim: the dead-letter exchange of policy "park" moves to the front
  without the shim: the shovel "pump" moves to the front

exchange "reminders" in vhost "/" (topic) needs the plugin or the shim
  routes "mail.*" to queue "q"
  without the shim: the dead-letter argument of queue "work" stays, so consumers must connect through the gateway

Exchanges that need the plugin or the shim: 2.
If the broker still has the old plugin, run `xdelay migrate shim`. The lines that say "without the shim" matter only to `xdelay migrate swap`.
"#;
    let from_windows = format!("\u{feff}{}\r\n", SHOP.replace('\n', "\r\n"));
    for file in [SHOP, &from_windows] {
        assert_eq!(migrate(&["report", "-"], file).await.printed(), expected);
    }

    let report = migrate(&["report", "-", "--json"], SHOP).await.printed();
    let report: Value = serde_json::from_str(&report).unwrap();
    let bypass = json!({"kind": "shovel", "name": "pump", "vhost": "/", "by_front": false});
    assert_eq!(report["exchanges"][0]["side_roads"][2], bypass);
}

#[tokio::test]
async fn an_internal_exchange_is_not_in_the_shims_way_but_a_name_of_xdelays_is() {
    let internal = shop_with(|shop| shop["exchanges"][0]["internal"] = true.into());
    let report = migrate(&["report", "-"], &internal).await.printed();
    assert!(report.contains("  in the way without the shim: it is internal"));
    let converted = migrate(&["convert", "--shim", "-"], internal).await;
    assert!(converted.printed().contains(r#""internal": true"#));

    let own_name = SHOP.replace("\"reminders\"", "\"x-delayed\"");
    let report = migrate(&["report", "-"], &own_name).await.printed();
    assert!(report.contains("  in the way: xdelay uses that name"));
    let converted = migrate(&["convert", "--shim", "-"], own_name).await;
    converted.assert_refused("rename the exchange");
}

#[tokio::test]
async fn the_binding_of_a_mark_is_no_bypass() {
    let mark = json!({
        "vhost": "/", "source": "x-delayed.mark.reminders", "destination": "reminders",
        "destination_type": "exchange", "routing_key": "", "arguments": {},
    });
    let marked = shop_with(|shop| shop["bindings"].as_array_mut().unwrap().push(mark.clone()));
    let report = async |file: &str| migrate(&["report", "-"], file).await.printed();
    assert_eq!(report(&marked).await, report(SHOP).await);
    let converted = migrate(&["convert", "-"], marked).await.printed();
    let converted: Value = serde_json::from_str(&converted).unwrap();
    assert_eq!(converted["bindings"][4], mark);
}

#[tokio::test]
async fn names_cannot_steer_the_terminal_or_the_shell() {
    let shop = SHOP.replace("\"reminders\"", r#""\u001b[2J$(id)*""#);
    let report = migrate(&["convert", "-"], shop).await.stderr;
    assert!(!report.contains('\u{1b}'), "{report}");
    assert!(report.contains("='\u{fffd}[[]2J$(id)[*]' "), "{report}");
}

#[tokio::test]
async fn a_file_that_is_no_definitions_gets_its_cause() {
    let untyped = shop_with(|shop| shop["exchanges"][0]["arguments"] = json!({}));
    let nested = "[".repeat(10_000);
    let cases: [(&[u8], &str); 10] = [
        (b"", "it is empty"),
        (&SHOP.as_bytes()[..SHOP.len() / 2], "it is cut short"),
        (b"{\"vhosts\": [{\"name\": \"\xc3", "it is cut short"),
        (b"listeners.tcp.default = 5672", "it is not JSON"),
        (b"\xff\xfe{\0}\0", "save it as UTF-8"),
        (nested.as_bytes(), "recursion limit"),
        (b"[1, 2]", "not RabbitMQ definitions"),
        (br#"{"name": "shop"}"#, "not RabbitMQ definitions"),
        (br#"{"exchanges": 3}"#, r#""exchanges" is not a list"#),
        (untyped.as_bytes(), "x-delayed-type"),
    ];
    for (file, cause) in cases {
        for step in ["report", "convert"] {
            let outcome = migrate(&[step, "-"], file).await;
            outcome.assert_refused(cause);
            assert_eq!(outcome.stdout, "");
        }
    }
    let missing = migrate(&["report", "/nowhere/definitions.json"], "").await;
    missing.assert_refused("No such file");
}

#[tokio::test]
async fn what_xdelay_could_not_serve_is_not_converted() {
    let internal = shop_with(|shop| shop["exchanges"][0]["internal"] = true.into());
    let circular = shop_with(|shop| {
        shop["policies"][1]["definition"]["alternate-exchange"] = "events".into();
    });
    for (file, cause) in [(internal, "it is internal"), (circular, "routes back")] {
        migrate(&["convert", "-"], file).await.assert_refused(cause);
    }
}

#[tokio::test]
async fn converting_keeps_the_rest_and_can_be_repeated() {
    let once = migrate(&["convert", "-"], SHOP).await.printed();
    assert_eq!(migrate(&["convert", "-"], &once).await.printed(), once);

    let [before, after] = [SHOP, &once].map(|it| serde_json::from_str::<Value>(it).unwrap());
    let in_another_vhost = ["/exchanges/3", "/bindings/3"];
    let not_xdelays = ["/rabbit_version", "/users", "/queues/3", "/bindings/0"];
    for pointer in not_xdelays.into_iter().chain(in_another_vhost) {
        assert_eq!(
            after.pointer(pointer),
            Some(before.pointer(pointer).unwrap())
        );
    }
}

#[tokio::test]
async fn converted_definitions_boot_a_broker_that_has_no_plugin() {
    let folder = scratch_dir();
    let file = folder.path().join("definitions.json");
    let converted = migrate(&["convert", "-"], SHOP).await;
    fs::write(&file, converted.stdout).unwrap();
    let config = format!("load_definitions = {}", file.display());
    let broker = broker_with_shovels().config(&config).start().await;

    // The sidecar declares the front again, and would fail on any difference.
    let (_, flags) = converted.stderr.split_once("`xdelay run`:").unwrap();
    let setup = Sidecar::at(&broker.url()).args(flags.split_whitespace());
    let _sidecar = setup.start().await;
    let client = Client::connect(&broker.url()).await;
    assert_bypasses_delay(&client, &mut client.consume("q").await).await;
}

#[tokio::test]
async fn the_management_api_is_read_and_its_password_never_shown() {
    let vhost = Vhost::new().await;
    let arguments = table([("x-delayed-type", text("topic"))]);
    let client = vhost.client().await;
    client.exchange("later", "topic", arguments).await;
    let url = |password: &str| {
        let (port, name) = (vhost.management.port, &vhost.name);
        format!("http://guest:{password}@127.0.0.1:{port}/api/definitions/{name}")
    };

    let report = migrate(&["report", &url("gu%65st")], "").await.printed();
    assert!(report.starts_with(r#"exchange "later" (topic) needs no plugin"#));

    for (password, cause) in [("s3cret", "refused the login"), ("s3cret/ #", "percent")] {
        let outcome = migrate(&["report", &url(password)], "").await;
        outcome.assert_refused(cause);
        assert!(!outcome.stderr.contains("s3cret"), "{outcome:?}");
    }
}
