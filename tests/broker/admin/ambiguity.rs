//! These tests check that a command which could mean two things does neither.

use super::{ONE_ATTEMPT, fields, named};
use crate::support::*;

/// Returns a rig whose sidecar also serves a second vhost.
async fn two_vhosts(args: &[&str]) -> (Rig, Vhost) {
    let (first, second) = (Vhost::new().await, Vhost::new().await);
    let vhosts = ["--vhost", &first.name, "--vhost", &second.name];
    let setup = Sidecar::on(&first).args(vhosts).args(args);
    (Rig::start(&first, setup).await, second)
}

#[tokio::test]
async fn an_id_that_several_messages_have_changes_none_until_it_is_narrowed() {
    let (rig, second) = two_vhosts(&[]).await;
    let message = named("42", HOUR_MS);
    let keyed = |key| message.clone().header("x-delay-routing-key", text(key));
    let others = [keyed("second"), keyed("third"), keyed("q").target("mail")];
    rig.schedule([message.clone()]).await;
    second.client().await.send(message).await;
    let sidecar = &rig.sidecar;
    sidecar.await_metric("xdelay_accepted_total", 2).await;
    let refusal = sidecar.refusal(&["cancel", "--id", "42"]).await;
    assert!(refusal.contains(&second.name), "{refusal}");
    rig.schedule(others).await;
    let before = sidecar.pending("").await;

    for verb in [
        &["cancel"][..],
        &["purge"],
        &["release"],
        &["reschedule", "--delay", "2h"],
        &["reschedule", "--by", "2h"],
    ] {
        let refusal = sidecar.refusal(&[verb, &["--id", "42"]].concat()).await;
        let receipts = fields(&before, "receipt");
        assert!(receipts.iter().all(|it| refusal.contains(it)), "{refusal}");
    }
    for (method, call) in [("DELETE", "messages"), ("POST", "cancel")] {
        let call = format!("{call}?id=42&vhost={}&exchange=", rig.vhost.name);
        let refusal = sidecar.api(method, &call, None).await;
        assert_eq!(refusal.status, 409, "{refusal:?}");
        let matches = refusal.json()["matches"].as_array().unwrap().clone();
        assert_eq!(fields(&matches, "routing_key"), ["q", "second", "third"]);
    }
    assert_eq!(sidecar.pending("").await, before);

    let shift = ["reschedule", "--id", "42", "--by", "1h", "--all"];
    assert_eq!(sidecar.ask_json(&shift).await["changed"], 5);
    sidecar
        .ask(&["cancel", "--id", "42", "--routing-key", "second"])
        .await;
    sidecar
        .ask(&["cancel", "--id", "42", "--vhost", &second.name])
        .await;
    for (query, count) in [("routing_key=third", 1), ("all=true", 2)] {
        let call = format!("messages?id=42&{query}");
        let answer = sidecar.api("DELETE", &call, None).await;
        assert_eq!(answer.json()["count"], count, "{answer:?}");
    }
    assert!(sidecar.pending("").await.is_empty());
}

#[tokio::test]
async fn a_cancel_by_id_finds_a_message_that_is_being_replaced() {
    let gated = crate::gateway::Gated::new().await;
    let message = || named("42", HOUR_MS).through("later");
    let replacing = async {
        loop {
            gated.client.send_all(vec![message(); 20]).await;
        }
    };
    let cancelling = async {
        let client = gated.gateway.client().await;
        for round in 0..60 {
            client.send(message()).await;
            let (method, call) =
                [("DELETE", "messages?id=42"), ("POST", "cancel?id=42")][round % 2];
            let answer = gated.sidecar.api(method, call, None).await.json();
            assert!(answer["count"] == 1 || answer["changed"] == 1, "{answer}");
        }
    };
    tokio::select! {
        () = replacing => unreachable!(),
        () = cancelling => {}
    }
}

#[tokio::test]
async fn an_id_that_several_dead_letters_have_replays_none_until_it_is_narrowed() {
    let (rig, second) = two_vhosts(ONE_ATTEMPT).await;
    let (sidecar, other) = (&rig.sidecar, second.client().await);
    for client in [&rig.client, &other] {
        client.send(named("42", 0).target("late")).await;
    }
    let both = async || sidecar.ask_json(&["status"]).await["dead_letters"] == 2;
    eventually("two dead letters", both).await;
    sidecar.ask(&["pause"]).await;

    let replay = ["dead", "replay", "--id", "42"];
    let refusal = sidecar.refusal(&replay).await;
    let listed = |vhost: &Vhost| refusal.contains(&format!(" {} ", vhost.name));
    assert!(listed(&rig.vhost) && listed(&second), "{refusal}");
    assert!(sidecar.pending("").await.is_empty());
    let all = [&replay[..], &["--all", "--dry-run"]].concat();
    assert_eq!(sidecar.ask_json(&all).await["replayed"], 2);
    sidecar
        .ask(&[&replay[..], &["--vhost", &second.name]].concat())
        .await;
    assert_eq!(fields(&sidecar.pending("").await, "vhost"), [&second.name]);
}

#[tokio::test]
async fn a_pause_finds_its_exchange_or_says_that_there_is_none() {
    let (rig, second) = two_vhosts(&[]).await;
    let (sidecar, other) = (&rig.sidecar, second.client().await);
    other.exchange("mail", "fanout", Default::default()).await;
    let first = &*rig.vhost.name;
    for verb in ["pause", "resume"] {
        for names in [
            &["--exchange", "mial"][..],
            &["--exchange", "mail", "--vhost", first],
        ] {
            let refusal = sidecar.refusal(&[&[verb], names].concat()).await;
            assert!(refusal.contains("knows no exchange"), "{refusal}");
        }
    }
    let paused = async || {
        let status = sidecar.ask_json(&["status"]).await;
        Vec::from_iter(
            fields(status["targets"].as_array().unwrap(), "vhost")
                .into_iter()
                .map(String::from),
        )
    };
    let told = sidecar.ask(&["pause", "--exchange", "mail"]).await;
    assert!(told.contains(&format!("vhost {}.", second.name)), "{told}");
    assert_eq!(paused().await, [&*second.name]);

    rig.fanout("mail").await;
    let refusal = sidecar.refusal(&["pause", "--exchange", "mail"]).await;
    assert!(
        refusal.contains(first) && refusal.contains("--vhost"),
        "{refusal}"
    );
    other.delete_exchange("mail").await;
    sidecar.ask(&["resume", "--exchange", "mail"]).await;
    assert!(paused().await.is_empty());
}

#[tokio::test]
async fn an_exchange_with_messages_can_be_paused_while_the_broker_is_down() {
    let vhost = Vhost::new().await;
    let proxy = Proxy::to(vhost.port).await;
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost.via(proxy.port))).await;
    rig.schedule([named("a", HOUR_MS).target("mail")]).await;
    proxy.refuse();
    rig.sidecar.unready().await;
    rig.sidecar.ask(&["pause", "--exchange", "mail"]).await;
    let refusal = rig.sidecar.refusal(&["pause", "--exchange", "mial"]).await;
    assert!(refusal.contains("could not ask the broker"), "{refusal}");
}

#[tokio::test]
async fn no_variable_widens_or_confirms_a_change() {
    let rig = Rig::new().await;
    rig.schedule([named("a", HOUR_MS)]).await;
    let run = async |args: &[&str], (name, value): (&str, &str), input: &str| {
        let mut command = rig.sidecar.command(args);
        command.env(name, value);
        CommandOutput::of(command, input).await
    };
    let (all, vhost) = (
        ("XDELAY_ALL", "true"),
        ("XDELAY_FILTER_VHOST", &*rig.vhost.name),
    );
    let move_all = ["reschedule", "--delay", "1s"];
    for args in [
        &["purge"][..],
        &["cancel"],
        &["release"],
        &move_all,
        &["dead", "replay"],
    ] {
        for variable in [all, vhost] {
            let ran = run(args, variable, "").await;
            assert!(!ran.succeeded && ran.stderr.contains("--all"), "{ran:?}");
        }
    }
    let ran = run(&["purge", "--all"], ("XDELAY_FILTER_VHOST", "other"), "").await;
    assert_eq!(ran.stdout, "Purged 0 messages.\n");

    let export = rig.sidecar.ask(&["export"]).await;
    let ran = run(&["import"], ("XDELAY_NO_PAUSE", "true"), &export).await;
    assert!(ran.stdout.contains("Releases are paused"), "{ran:?}");
    let swap = ["migrate", "swap", "--rabbitmqctl", "false"];
    let ran = run(&swap, ("XDELAY_UNDO", "true"), "").await;
    assert!(ran.stderr.contains("give --undo"), "{ran:?}");
    let help = rig.sidecar.ask(&["migrate", "swap", "--help"]).await;
    assert!(!help.contains("XDELAY_CONSUMERS_ON_GATEWAY"), "{help}");

    let ran = run(&["cancel"], ("XDELAY_FILTER_ID", "a"), "").await;
    assert_eq!(ran.stdout, "Cancelled 1 message.\n");
}

#[tokio::test]
async fn a_change_to_many_shows_its_count_and_asks_on_a_terminal() {
    let rig = Rig::with(ONE_ATTEMPT).await;
    rig.schedule([named("dead", 0).target("missing")]).await;
    rig.await_dead_letters(1).await;
    rig.await_pending(0).await;
    let messages = [("a", 1), ("b", 24), ("c", 48)].map(|(id, hours)| named(id, hours * HOUR_MS));
    rig.schedule(messages).await;
    let sidecar = &rig.sidecar;
    let before = sidecar.pending("").await;
    for (args, typed, question) in [
        (&["purge", "--all"][..], "n\n", "Purge 3 messages?"),
        (&["cancel", "--due-after", "2h"], "\n", "Cancel 2 messages?"),
        (
            &["release", "--routing-key", "q"],
            "\x04",
            "Make 3 messages due now?",
        ),
        (
            &["reschedule", "--all", "--delay", "2h"],
            "no\n",
            "2 messages would go out earlier?",
        ),
        (
            &["dead", "replay", "--reason", "no-exchange"],
            "n\n",
            "Replay 1 message?",
        ),
    ] {
        let ran = sidecar.attempt_on_terminal(args, typed).await;
        assert!(!ran.succeeded && ran.stdout.contains(question), "{ran:?}");
    }
    assert_eq!(sidecar.pending("").await, before);

    for (args, typed, told) in [
        (&["cancel", "--id", "a"][..], "", "Cancelled 1 message."),
        (
            &["reschedule", "--all", "--by", "1h", "--yes"],
            "",
            "Moved 2 messages 1h 0m later.",
        ),
        (&["purge", "--all"], "y\n", "Purged 2 messages."),
        (&["purge", "--all"], "", "Purged 0 messages."),
    ] {
        let ran = sidecar.attempt_on_terminal(args, typed).await;
        assert!(ran.succeeded && ran.stdout.contains(told), "{ran:?}");
    }
}
