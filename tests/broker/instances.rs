//! These tests run several sidecars on one PostgreSQL database.

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::support::*;

const RELEASED: &str = "xdelay_released_total";

fn instance(vhost: &Vhost, database: &Database) -> SidecarSetup {
    Sidecar::on(vhost).env("XDELAY_POSTGRES_URL", database.url())
}

/// Starts a second sidecar beside the rig's, which reads the intake.
async fn pair() -> (Rig, Sidecar) {
    let (vhost, database) = tokio::join!(Vhost::new(), Database::new());
    let rig = Rig::start(&vhost, instance(&vhost, &database)).await;
    (rig, instance(&vhost, &database).start().await)
}

/// With this many targets each of two instances gets some, except one time in 2^23.
async fn spread(rig: &Rig) -> Vec<String> {
    let exchanges = Vec::from_iter((0..24).map(|n| format!("target-{n}")));
    for exchange in &exchanges {
        rig.fanout(exchange).await;
    }
    exchanges
}

fn one_each(exchanges: &[String], delay: i64) -> impl Iterator<Item = Message> {
    let message = move |(n, it): (_, &String)| Message::to("").target(it).delay(delay).number(n);
    exchanges.iter().enumerate().map(message)
}

#[tokio::test]
async fn targets_spread_and_sigterm_hands_them_over_in_order_with_no_duplicate() {
    const COUNT: usize = 2_400;
    let (mut rig, mut other) = pair().await;
    let exchanges = spread(&rig).await;
    rig.client.send_all(one_each(&exchanges, 50)).await;
    rig.inbox.take(exchanges.len()).await;
    rig.await_pending(0).await;
    let shares = [
        rig.sidecar.metric(RELEASED).await,
        other.metric(RELEASED).await,
    ];
    assert!(shares.iter().all(|&share| share > 0.0), "{shares:?}");

    let message = |n: usize| Message::to("").target(&exchanges[n % 24]).number(n);
    let stop = async {
        let first = rig.inbox.next().await;
        assert!(rig.sidecar.terminate().await.success());
        first
    };
    let ((), first) = tokio::join!(rig.client.send_all((0..COUNT).map(message)), stop);
    let mut expected = Vec::from_iter(0..24);
    for arrival in [first].into_iter().chain(rig.inbox.take(COUNT - 1).await) {
        let n = arrival.number();
        assert_eq!(n, expected[n % 24], "{arrival:?}");
        expected[n % 24] += 24;
    }
    other.await_metric("xdelay_pending_messages", 0).await;
    rig.assert_idle().await;
    assert!(other.terminate().await.success());
}

#[tokio::test]
async fn a_killed_instance_leaves_its_targets_and_the_intake_to_the_other() {
    let (mut rig, _other) = pair().await;
    let exchanges = spread(&rig).await;
    rig.schedule(one_each(&exchanges, 700)).await;
    rig.sidecar.kill();
    rig.client.send(Message::to("q").delay(0).number(24)).await;
    rig.inbox.each_at_least_once(25).await;
}

#[tokio::test]
async fn a_frozen_instance_is_passed_over_and_sends_nothing_cancelled_when_it_wakes() {
    let (mut rig, mut other) = pair().await;
    let exchanges = spread(&rig).await;
    let doomed = one_each(&exchanges, HOUR_MS).map(|it| it.header("x-delay-id", text("a")));
    rig.schedule(doomed.chain(one_each(&exchanges, 700))).await;
    rig.sidecar.process.signal(Signal::STOP);
    rig.inbox.each_at_least_once(24).await;
    let cancels = one_each(&exchanges, 0).map(|it| it.header("x-delay-cancel", text("a")));
    rig.client.send_all(cancels).await;
    other.await_metric("xdelay_cancelled_total", 24).await;

    rig.sidecar.process.signal(Signal::CONT);
    other.terminate().await;
    rig.client.send(Message::to("q").body("marker")).await;
    for again in rig.inbox.before("marker").await {
        assert_eq!(again.header("x-delayed-id"), None);
    }
    rig.await_pending(0).await;
}

#[tokio::test]
async fn an_instance_that_is_cut_off_from_either_server_gives_way() {
    join_all([true, false].map(async |from_broker| {
        let (vhost, database) = tokio::join!(Vhost::new(), Database::new());
        let proxy = Proxy::to(if from_broker {
            vhost.port
        } else {
            database.port
        })
        .await;
        let setup = match from_broker {
            true => instance(&vhost.via(proxy.port), &database),
            false => instance(&vhost, &database.via(proxy.port)),
        };
        let mut rig = Rig::start(&vhost, setup).await;
        let _other = instance(&vhost, &database).start().await;
        let exchanges = spread(&rig).await;
        rig.schedule(one_each(&exchanges, 700)).await;
        proxy.black_hole();
        rig.inbox.each_at_least_once(24).await;

        proxy.refuse();
        rig.sidecar.unready().await;
        rig.client.send(Message::to("q").body("marker")).await;
        rig.inbox.before("marker").await;
    }))
    .await;
}

#[tokio::test]
async fn nothing_is_acked_while_the_database_is_away_and_its_crash_loses_nothing() {
    let (vhost, mut postgres) = tokio::join!(Vhost::new(), Postgres::stopped(""));
    let setup = instance(&vhost, &postgres.database("postgres"));
    let mut sidecar = setup.spawn();
    sidecar.await_log("PostgreSQL is away").await;
    postgres.restart().await;
    sidecar.ready().await;
    let client = vhost.client().await;
    let mut inbox = client.inbox("q").await;
    let message = |n| Message::to("q").delay(500).number(n);
    client.send_all((0..100).map(message)).await;
    sidecar.await_metric("xdelay_accepted_total", 100).await;

    postgres.crash().await;
    client.send_all((100..200).map(message)).await;
    assert!(sidecar.unready().await.contains("PostgreSQL is away"));
    sidecar.await_metric("xdelay_store_up", 0).await;
    assert_eq!(sidecar.get("/healthz").await.status, 200);
    let waiting = async || client.depth(INTAKE).await >= 100;
    eventually("the messages to wait in the intake", waiting).await;
    postgres.restart().await;
    inbox.each_at_least_once(200).await;
}

#[tokio::test]
async fn clocks_that_are_hours_apart_make_nothing_early_or_late() {
    let (vhost, database) = tokio::join!(Vhost::new(), Database::new());
    let skewed = |offset| {
        instance(&vhost, &database)
            .env("FAKETIME", offset)
            .env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
    };
    let mut rig = Rig::start(&vhost, skewed("-2h")).await;
    let _fast = skewed("+2h").start().await;
    let exchanges = spread(&rig).await;
    let earliest = now_ms() + 600;
    rig.client.send_all(one_each(&exchanges, 600)).await;
    for arrival in rig.inbox.take(24).await {
        assert!(arrival.due_ms() >= earliest, "{arrival:?}");
        arrival.assert_not_early();
    }
}

#[tokio::test]
async fn an_empty_url_or_a_missing_database_stops_the_start_and_shows_no_password() {
    let (vhost, postgres) = tokio::join!(Vhost::new(), Postgres::shared());
    let missing = postgres.database("none").url().replace('@', ":hunter2@");
    for (url, cause) in [("", "postgres://user"), (&missing, "does not exist")] {
        let mut sidecar = Sidecar::on(&vhost).args(["--postgres-url", url]).spawn();
        assert!(!sidecar.process.exited().await.success());
        let log = sidecar.logs();
        assert!(log.contains(cause) && !log.contains("hunter2"), "{log}");
    }
}

#[tokio::test]
async fn export_and_import_move_messages_to_postgres_and_back() {
    let (mut rig, database) = tokio::join!(Rig::new(), Database::new());
    let message = |n| Message::to("q").until(now_ms() + HOUR_MS).number(n);
    let named = (0..300).map(|n| message(n).header("x-delay-id", n as i64));
    rig.schedule(named).await;
    let command = async |sidecar: &Sidecar, args: &[&str]| {
        let mut command = xdelay();
        command.env("XDELAY_DATA_DIR", &sidecar.setup.data_dir);
        output_of(command.args(args)).await
    };
    let original = command(&rig.sidecar, &["export"]).await;
    let scratch = scratch_dir();
    let file = scratch.path().join("export.jsonl");

    for next in [instance(&rig.vhost, &database), Sidecar::on(&rig.vhost)] {
        let file = file.to_str().unwrap();
        command(&rig.sidecar, &["export", file]).await;
        rig.sidecar.terminate().await;
        rig.sidecar = next.start().await;
        command(&rig.sidecar, &["import", "--no-pause", file]).await;
        rig.await_pending(300).await;
        assert_eq!(command(&rig.sidecar, &["export"]).await, original);
    }
}

#[tokio::test]
async fn doctor_examines_the_database_and_creates_nothing() {
    let (vhost, database) = tokio::join!(Vhost::new(), Database::new());
    let mut doctor = xdelay();
    doctor.args(["doctor", "--amqp-url", &vhost.url(), "--postgres-url"]);
    let report = output_of(doctor.arg(database.url())).await;
    assert!(report.contains("commits wait for no standby"), "{report}");
    assert_eq!(database.sql("SELECT to_regnamespace('xdelay')").await, "");
}
