//! Defines the faults that hit a single target, message or account, and that must not make the
//! healthy target late.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::deployment::{ADMIN_TOKEN, Deployment, ORDERS, STUCK};
use crate::faults::{Fault, wait};
use crate::healthy_target::Period;
use crate::ledger::{Ingress, body};
use crate::support::*;
use crate::{await_every_way_in, await_ledger};

pub fn all() -> Vec<Fault> {
    vec![
        Fault::of_another("a queue with no majority", 4, lose_majority),
        Fault::of_another("poison in the intake", 3, poison_the_intake),
        Fault::of_another("names that end the connection", 3, async |deployment| {
            let name = |it: usize| format!("{}{}", "x".repeat(it % 3), "换".repeat(72 + it / 3));
            fail_to_release(deployment, (0..20).map(name)).await;
        }),
        Fault::of_another("2,000 missing exchanges", 2, async |deployment| {
            fail_to_release(deployment, (0..2000).map(|it| format!("missing-{it}"))).await;
        }),
        Fault::of_another("few channels allowed", 2, async |deployment| {
            let user = &deployment.user.name;
            let count =
                format!("rabbit_channel_tracking:count_tracked_items_in({{user, <<{user:?}>>}}).");
            let open: usize = deployment.brokers[0]
                .ctl(&["eval", &count])
                .await
                .trim()
                .parse()
                .unwrap();
            burst_under_limit(deployment, "max-channels", open + 10).await;
        }),
        Fault::of_another("no more connections allowed", 2, async |deployment| {
            burst_under_limit(deployment, "max-connections", 1).await;
        }),
        Fault::of_another("password rotated", 3, rotate_password),
        Fault::new("restart with flipped bits", 3, flip_bits),
    ]
}

/// Publishes through the intake, enters the messages in the ledger, and returns their numbers.
async fn schedule(deployment: &Deployment, messages: impl Iterator<Item = Message>) -> Vec<usize> {
    let (ledger, due_ms) = (&deployment.load.ledger, now_ms() + 1500);
    let number = |message: Message| {
        let number = ledger.lock().issue(Ingress::Intake, due_ms, false);
        (number, message.until(due_ms).body(body(number)))
    };
    let (numbers, messages): (Vec<_>, Vec<_>) = messages.map(number).unzip();
    deployment.vhost.client().await.send_all(messages).await;
    numbers.iter().for_each(|&it| ledger.lock().confirm(it));
    numbers
}

async fn await_arrivals(deployment: &mut Deployment, numbers: &[usize]) {
    await_ledger(deployment, "the fault's messages", |it| {
        it.have_arrived(numbers)
    })
    .await;
}

/// Makes one queue lose its majority. Some of its messages go by the default exchange, which the
/// intake's and the retry exchange's messages use too.
async fn lose_majority(deployment: &mut Deployment) {
    let stalled = format!("xdelay_release_stalled{{exchange=\"{STUCK}\"}}");
    let to_stuck = |it| Message::to(STUCK).target(if it % 10 == 0 { "" } else { STUCK });
    // A channel that has already used the queue goes on working, and any other channel waits for
    // the queue. Both cases are tried.
    if fastrand::bool() {
        let numbers = schedule(deployment, (0..10).map(to_stuck)).await;
        await_arrivals(deployment, &numbers).await;
    }
    deployment.brokers[0]
        .take_majority(&deployment.vhost.name, STUCK)
        .await;
    let numbers = schedule(deployment, (0..3000).map(to_stuck)).await;
    deployment.sidecars[0].await_metric(&stalled, 1).await;
    await_every_way_in(deployment, "beside it").await;
    wait(1000..4000).await;
    deployment.brokers[0]
        .restore_majority(&deployment.vhost.name, STUCK)
        .await;
    await_arrivals(deployment, &numbers).await;
}

async fn poison_the_intake(deployment: &mut Deployment) {
    for kind in Poison::kinds(&deployment.brokers[0]).await {
        let parked = deployment.load.ledger.lock().parked + 1;
        kind.send(&deployment.vhost, INTAKE, "poison").await;
        await_ledger(deployment, "the poison to be parked", |it| {
            it.parked >= parked
        })
        .await;
    }
}

/// Schedules messages whose release fails a few times, until they are too late and become dead
/// letters.
async fn fail_to_release(deployment: &mut Deployment, exchanges: impl Iterator<Item = String>) {
    let message = |it: String| {
        Message::to("")
            .target(&it)
            .header("x-delay-max-lateness", 2500)
    };
    let numbers = schedule(deployment, exchanges.map(message)).await;
    await_arrivals(deployment, &numbers).await;
}

/// Gives sixty targets a backlog at once, while the broker limits xdelay's user.
async fn burst_under_limit(deployment: &mut Deployment, limit: &str, value: usize) {
    let client = deployment.vhost.client().await;
    let exchanges = Vec::from_iter((0..60).map(|it| format!("one-of-many-{it}")));
    for exchange in &exchanges {
        client
            .exchange(exchange, "fanout", Default::default())
            .await;
        client.bind(ORDERS, exchange, "").await;
    }
    let path = format!("user-limits/{}/{limit}", deployment.user.name);
    deployment
        .vhost
        .management
        .put(&path, json!({ "value": value }))
        .await;
    let messages = exchanges.iter().cycle().take(6000);
    let numbers = schedule(deployment, messages.map(|it| Message::to("").target(it))).await;
    await_arrivals(deployment, &numbers).await;
    deployment.vhost.management.delete(&path).await;
}

async fn rotate_password(deployment: &mut Deployment) {
    deployment.user.password = format!("rotated-{}", fastrand::u32(..));
    let account = json!({ "password": deployment.user.password, "tags": "" });
    let path = format!("users/{}", deployment.user.name);
    deployment.vhost.management.put(&path, account).await;
    deployment.write_url();
    if fastrand::bool() {
        deployment.sidecars[0].process.signal(Signal::HUP);
    }
    wait(1000..3000).await;
    let period = Period::Everyone("connections cut after a rotation");
    deployment.load.healthy.begin(period).await;
    deployment.proxy.cut();
}

/// Flips bits in the store while the sidecar is stopped, so that it meets them once it runs again.
/// One flipped bit can be corrected, and two cannot.
async fn flip_bits(deployment: &mut Deployment) {
    let (client, round) = (deployment.vhost.client().await, fastrand::u32(..));
    let name = format!("fragile-{round}");
    client.exchange(&name, "fanout", Default::default()).await;
    let mut inbox = client.inbox(&name).await;
    client.bind(&name, &name, "").await;
    let ids = Vec::from_iter((0..20).map(|it| format!("{name}-{it}")));
    let message = |id: &String| {
        let message = Message::to("").target(&name).delay(HOUR_MS);
        message
            .header("x-delay-id", text(id))
            .body(format!("<{id}>"))
    };
    client.send_all(ids.iter().map(message)).await;
    let token = format!("Bearer {ADMIN_TOKEN}");
    let call = async |deployment: &Deployment, method: &str, path: &str| {
        let url = deployment.sidecars[0].url(&format!("/api/v1/{path}?exchange={name}"));
        let answer = request(method, &url, Some(&token), None).await.unwrap();
        assert_eq!(answer.status, 200, "{answer:?}");
        answer.json()
    };
    let pending = async || {
        call(deployment, "GET", "messages").await["messages"]
            .as_array()
            .unwrap()
            .len()
    };
    eventually("the fragile messages", async || {
        pending().await == ids.len()
    })
    .await;

    // An export moves the messages from the journal to the tables.
    let mut export = deployment.sidecars[0].command(&["export", "/dev/null"]);
    output_of(export.env("XDELAY_ADMIN_TOKEN", ADMIN_TOKEN)).await;
    assert!(deployment.sidecars[0].terminate().await.success());
    let folder = deployment.sidecars[0].setup.data_dir.clone();
    let flipped = fastrand::choose_multiple(&ids, fastrand::usize(1..=3));
    let mut bytes = fs::read(folder.join("store.redb")).unwrap();
    for id in &flipped {
        let bits = fastrand::choice([0b1, 0b11]).unwrap();
        let places = Vec::from_iter(memchr::memmem::find_iter(&bytes, &format!("<{id}>")));
        assert!(!places.is_empty());
        places.into_iter().for_each(|at| bytes[at] ^= bits);
    }
    fs::write(folder.join("store.redb"), bytes).unwrap();
    deployment.sidecars[0].restart().await;
    deployment
        .load
        .healthy
        .begin(Period::Another("bits flipped"))
        .await;

    call(deployment, "POST", "release").await;
    let lists = fs::read_dir(folder.join("damaged")).into_iter().flatten();
    let lists = lists
        .map(|it| it.unwrap().path())
        .filter(|it| it.extension().unwrap() == "jsonl");
    let reports = String::from_iter(lists.map(|it| fs::read_to_string(it).unwrap()));
    let (lost, kept): (Vec<_>, Vec<_>) = ids
        .iter()
        .partition(|it| reports.contains(&format!("\"{it}\"")));
    assert!(lost.iter().all(|it| flipped.contains(it)), "{reports}");
    let arrived = inbox.take(kept.len()).await;
    assert!(
        arrived
            .iter()
            .map(Arrival::text)
            .eq(kept.iter().map(|it| format!("<{it}>")))
    );
    println!(
        "  {} hit, {} of them reported as damaged",
        flipped.len(),
        lost.len()
    );
}
