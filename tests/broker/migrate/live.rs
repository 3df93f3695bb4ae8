//! These tests run `swap`, `pending`, `export`, `check` and then `shim` on a real broker with a
//! stand-in for the plugin.

use std::fs;

use serde_json::{Value, json};

use super::old_plugin::OldPlugin;
use super::{Outcome, SHOP, assert_bypasses_delay, broker_with_shovels, on_broker};
use crate::support::*;

struct Shop {
    broker: Broker,
    sidecar: Sidecar,
    gateway_port: u16,
    client: Client,
    inbox: Inbox,
    /// The stand-in for the plugin took its messages at this time.
    held_ms: i64,
}

/// These steps share one test, since each needs the step before and a broker takes long to boot.
#[tokio::test]
async fn a_live_broker_leaves_the_plugin_step_by_step() {
    let boot_folder = scratch_dir();
    // A node that boots from definitions has no user but theirs.
    let all: Value = serde_json::from_str(SHOP).unwrap();
    let login = ["users", "vhosts", "permissions"].map(|key| (key, all[key].clone()));
    let login = Value::from_iter(login).to_string();
    fs::write(boot_folder.path().join("login.json"), login).unwrap();
    let config = format!("load_definitions = {}", boot_folder.path().display());
    let plugin = OldPlugin::stand_in().await;
    let broker = plugin.on(broker_with_shovels()).config(&config);
    let broker = broker.start().await;
    if broker.version().await < (3, 13) {
        let check = Outcome::of(&mut on_broker(&broker, "migrate check"), "").await;
        return check.assert_refused("needs RabbitMQ 3.13");
    }
    let mut shop = Shop::open(broker).await;
    let boot_file = boot_folder.path().join("shop.json");
    fs::write(&boot_file, SHOP).unwrap();
    let before = shop.topology().await;

    let check = shop.migrate("check").await;
    check.assert_refused("\"orders\" in vhost \"/\" is still the plugin's");
    check.assert_refused("holds 3 messages");
    check.assert_refused("shop.json\", and would not start");
    shop.migrate("pending")
        .await
        .assert_refused("`xdelay migrate swap` first");
    shop.migrate("swap")
        .await
        .assert_refused("--consumers-on-gateway");
    let plan = shop.migrate("swap --only-exchange orders --dry-run").await;
    assert_eq!(plan.printed().lines().count(), 4);
    assert_eq!(shop.topology().await, before);

    let swap = shop
        .migrate("swap --only-exchange orders --watch 1ms")
        .await;
    swap.printed();
    assert_eq!(shop.type_of("orders").await, "direct");
    assert_eq!(shop.type_of("reminders").await, "x-delayed-message");
    assert_bypasses_delay(&shop.client, &mut shop.inbox).await;

    shop.migrate("swap --undo").await.printed();
    assert_eq!(shop.topology().await, before);

    shop.migrate("swap --consumers-on-gateway").await.printed();
    let mail = Message::to("mail.now").through("reminders");
    shop.client.send(mail).await;
    assert_eq!(shop.inbox.next().await.routing_key, "mail.now");

    shop.swap_right_after_a_declare().await;
    shop.move_pending().await;
    let converted = shop.run("migrate convert -", SHOP).await.printed();
    fs::write(&boot_file, &converted).unwrap();
    shop.exempt_from_policies().await;
    let verdict = shop.migrate("check").await.printed();
    assert!(verdict.starts_with("It is safe"), "{verdict}");

    shop.adopt_the_shim().await;
    let for_shim = shop.run("migrate convert --shim -", &converted).await;
    fs::write(&boot_file, for_shim.printed()).unwrap();
    let verdict = shop.migrate("check").await.printed();
    assert!(verdict.starts_with("The shim serves"), "{verdict}");
    let after = shop.topology().await;
    assert_eq!(after[1], before[1], "the bindings");
    let parameters = after[3].as_array().unwrap();
    assert!(parameters.contains(&before[3][0]), "the shovel");
}

#[tokio::test]
async fn a_rabbitmqctl_that_does_not_answer_is_named_as_the_cause() {
    for (command, cause) in [
        ("/nowhere/rabbitmqctl", "--rabbitmqctl 'docker exec -i"),
        ("true", "It must get standard input"),
        ("sh -c 'echo node is down >&2; exit 69'", "node is down"),
    ] {
        let mut check = xdelay();
        check.args(["migrate", "check", "--rabbitmqctl", command]);
        Outcome::of(&mut check, "").await.assert_refused(cause);
    }
}

impl Shop {
    async fn open(broker: Broker) -> Self {
        let held_ms = broker
            .ctl(&["eval", include_str!("three_pending.eval")])
            .await;
        let definitions = serde_json::from_str(SHOP).unwrap();
        broker.management.post("definitions", definitions).await;
        let client = Client::connect(&broker.url()).await;
        let gateway_port = free_port();
        let gateway = format!("--gateway-listen=127.0.0.1:{gateway_port}");
        Self {
            sidecar: Sidecar::at(&broker.url()).args([gateway]).start().await,
            gateway_port,
            inbox: client.consume("q").await,
            held_ms: held_ms.trim().parse().unwrap(),
            client,
            broker,
        }
    }

    /// A declare tells the gateway that the plugin delays this exchange's messages. `xdelay migrate
    /// swap` then replaces the exchange with an ordinary one. A message that is sent right
    /// afterwards must still not arrive early.
    async fn swap_right_after_a_declare(&self) {
        let url = format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.gateway_port);
        let (direct, moved) = (&self.client, Client::connect(&url).await);
        let mut inbox = moved.inbox("hasty").await;
        for client in [direct, &moved] {
            let arguments = table([("x-delayed-type", text("fanout"))]);
            client
                .exchange("hasty", "x-delayed-message", arguments)
                .await;
        }
        // The test changes the exchange's type itself, because starting `swap` would take too long.
        direct.delete_exchange("hasty").await;
        direct.exchange("hasty", "fanout", Default::default()).await;
        direct.bind("hasty", "hasty", "").await;

        let sent_ms = now_ms();
        direct
            .send(Message::to("").through("hasty").delay(500))
            .await;
        let arrival = inbox.next().await;
        assert!(arrival.at_ms() >= sent_ms + 500, "early: {arrival:?}");
        direct.delete_queue("hasty").await;
    }

    /// One message waits in xdelay meanwhile. The boot file is the only thing that is left to do.
    async fn adopt_the_shim(&mut self) {
        let waiting = Message::to("timeout").through("events").body("waiting");
        self.client.send(waiting.delay(3_600_000)).await;
        let adoption = self.migrate("shim").await;
        adoption.assert_refused("`xdelay migrate convert --shim`");
        let note = r#""hasty" in vhost "/" stays an ordinary one"#;
        assert!(adoption.stdout.contains(note), "{adoption:?}");
        assert_eq!(self.type_of("hasty").await, "fanout");
        assert_eq!(self.type_of("orders").await, "x-delayed-message");
        assert_bypasses_delay(&self.client, &mut self.inbox).await;

        let mail = Message::to("mail.later").through("reminders").body("mail");
        self.client.send(mail.delay(500)).await;
        self.inbox.next().await.assert_not_early();
        self.run("release --exchange orders", "").await.printed();
        assert_eq!(self.inbox.next().await.text(), "waiting");
        self.migrate("swap").await.assert_refused("need no swap");
    }

    async fn exempt_from_policies(&self) {
        let management = &self.broker.management;
        for (path, definition) in [
            ("policies/%2f/week", json!({"message-ttl": 604_800_000})),
            ("operator-policies/%2f/cap", json!({"max-length": 900_000})),
        ] {
            let policy = json!({"pattern": "", "priority": -1, "definition": definition});
            management.put(path, policy).await;
        }
        let check = self.migrate("check").await;
        check.assert_refused(r#"policy "week" covers"#);
        check.assert_refused("rabbitmqctl set_operator_policy -p / ");

        let swap = self.migrate("swap --watch 1ms").await.printed();
        assert_eq!(swap.matches(", add the ").count(), 2, "{swap}");
        eventually("the front to be exempt", async || {
            let front = management.get("queues/%2f/x-delayed.to.orders").await;
            front["operator_policy"] == "x-delayed"
                && front["effective_policy_definition"] == json!({"delivery-limit": i32::MAX})
        })
        .await;
        let again = self.migrate("swap --dry-run").await.printed();
        assert!(!again.contains(", add the "), "{again}");
    }

    async fn move_pending(&mut self) {
        // This recreates a move that stopped between storing a batch and deleting it from the
        // plugin.
        let export = self.migrate("export").await.printed();
        let first_two = export.lines().filter(|line| !line.contains(r#""Mg==""#));
        let first_two = first_two.collect::<Vec<_>>().join("\n");
        self.run("import --no-pause", &first_two).await.printed();

        let moved = self.migrate("pending --json --margin 30m").await.printed();
        assert_eq!(moved.trim(), r#"{"moved":2,"doubled":0,"left":1}"#);
        let moved = self.migrate("pending --json").await.printed();
        assert_eq!(moved.trim(), r#"{"moved":1,"doubled":0,"left":0}"#);

        self.sidecar.restart().await;
        let listed = self.run("list --json", "").await.printed();
        let listed: Value = serde_json::from_str(&listed).unwrap();
        let messages = listed["messages"].as_array().unwrap().iter();
        let dues = messages.map(|it| it["due"].as_str().unwrap().parse().unwrap());
        let dues: Vec<jiff::Timestamp> = dues.collect();
        assert_eq!(dues.len(), 3);
        for (due, delay_ms) in dues.iter().zip([600_000, 3_600_000, 7_200_000]) {
            let late_ms = due.as_millisecond() - self.held_ms - delay_ms;
            assert!((0..10).contains(&late_ms), "{late_ms} ms after its time");
        }

        // Only the BCC header of these messages leads to the queue.
        let release = self.run("release --exchange orders", "").await;
        release.printed();
        for arrival in self.inbox.take(3).await {
            assert_eq!(arrival.routing_key, "unbound");
            let id = arrival.properties.message_id().as_ref().unwrap();
            assert_eq!(id.as_str(), arrival.text());
        }
    }

    async fn migrate(&self, step: &str) -> Outcome {
        self.run(&format!("migrate {step}"), "").await
    }

    async fn run(&self, words: &str, input: &str) -> Outcome {
        let mut command = on_broker(&self.broker, words);
        command.env("XDELAY_DATA_DIR", &self.sidecar.setup.data_dir);
        Outcome::of(&mut command, input).await
    }

    async fn type_of(&self, exchange: &str) -> Value {
        let path = format!("exchanges/%2f/{exchange}");
        self.broker.management.get(&path).await["type"].take()
    }

    /// Returns the broker's definitions, sorted, without xdelay's own.
    async fn topology(&self) -> Value {
        let definitions = self.broker.management.get("definitions").await;
        let sections = ["exchanges", "bindings", "policies", "parameters"].map(|section| {
            let entries = definitions[section].as_array().unwrap().iter();
            let is_own = |name: &Value| name.as_str().is_some_and(|it| it.starts_with("x-delayed"));
            let entries = entries.filter(|it| !is_own(&it["name"]) && !is_own(&it["source"]));
            let mut entries: Vec<_> = entries.collect();
            entries.sort_by_key(|entry| entry.to_string());
            entries
        });
        json!(sections)
    }
}
