//! These tests cover several instances on one database, and failures of that database.

use std::sync::OnceLock;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::{join_all, try_join_all};

use super::*;
use crate::support::{Postgres, Proxy, within};

async fn instance(database: &Database) -> Store {
    connect(&database.url(), None).await.unwrap()
}

async fn await_health(store: &Store, up: bool) {
    let mut health = store.health();
    let changed = health.wait_for(|it| it.is_up() == up);
    within("the store's health to change", changed)
        .await
        .unwrap();
}

async fn refusal(url: &str) -> String {
    let outcome = within("a refusal", connect(url, None)).await;
    outcome.err().expect(url).to_string()
}

#[tokio::test]
async fn instances_that_start_together_make_one_store() {
    let database = Database::new().await;
    let stores = join_all((0..6).map(|_| instance(&database))).await;
    assert!(stores.iter().all(|store| store.id() == stores[0].id()));
}

#[tokio::test]
async fn the_store_has_offered_a_reading_of_its_clock_by_the_time_that_it_opens() {
    static READING: OnceLock<Duration> = OnceLock::new();
    let database = Database::new().await;
    let address = Address::parse(&database.url()).unwrap();
    let timer = Metrics::default().commit_seconds;
    let before = UNIX_EPOCH.elapsed().unwrap();
    let open = postgres::Postgres::open(address, None, timer, |it| _ = READING.set(it.time));
    let _store = open.await.unwrap();
    assert!((before..UNIX_EPOCH.elapsed().unwrap()).contains(READING.get().unwrap()));
}

#[tokio::test]
async fn later_tables_are_used_unless_they_say_otherwise() {
    let database = Database::new().await;
    let old = instance(&database).await;
    add(&old, record(1, "before")).await;
    let upgrade =
        "ALTER TABLE xdelay.messages ADD novelty text; UPDATE xdelay.store SET version = 99";
    database.sql(upgrade).await;
    add(&old, record(2, "after")).await;
    set_can_release(&old, true).await;
    assert_eq!(bodies(&claim(&old, 2, 9).await), ["before", "after"]);
    assert_eq!(instance(&database).await.id(), old.id());

    database
        .sql("UPDATE xdelay.store SET least_version = 99")
        .await;
    assert!(refusal(&database.url()).await.contains("later xdelay"));
}

#[tokio::test]
async fn a_database_that_has_lost_the_store_stops_the_instance() {
    let database = Database::new().await;
    let store = instance(&database).await;
    database.sql("DROP SCHEMA xdelay CASCADE").await;
    let mut health = store.health();
    let failed = health.wait_for(|it| matches!(it, Health::Failed(_)));
    within("a failure", failed).await.unwrap();
}

#[tokio::test]
async fn a_target_changes_hands_only_once_its_claims_are_settled() {
    let database = Database::new().await;
    let (first, second) = (instance(&database).await, instance(&database).await);
    set_can_release(&first, true).await;
    add(&second, named("a", 1, "a")).await;
    add(&second, record(2, "b")).await;
    assert_eq!(
        within("a wake-up", first.wake_queue().next()).await,
        target()
    );
    let sequence = claim(&first, 9, 1).await[0].stored.sequence;
    assert_eq!(apply(&second, cancel("a")).await, Outcome::InDoubt);

    set_can_release(&first, false).await;
    set_can_release(&second, true).await;
    assert_eq!(claim(&first, 9, 9).await, []);
    assert_eq!(claim(&second, 9, 9).await, []);
    apply(&first, Command::Done { sequence }).await;
    assert_eq!(bodies(&claim(&second, 9, 9).await), ["b"]);

    set_can_release(&second, false).await;
    set_can_release(&first, true).await;
    add(&first, record(3, "c")).await;
    second.set_pinned(&target(), true);
    assert_eq!(bodies(&claim(&second, 9, 9).await), ["c"]);
}

#[tokio::test]
async fn of_a_cancel_and_a_claim_on_two_instances_exactly_one_wins() {
    let database = Database::new().await;
    let (releaser, other) = (instance(&database).await, instance(&database).await);
    set_can_release(&releaser, true).await;
    for _ in 0..100 {
        let twice = [&releaser, &other].map(|store| add(store, named("a", 1, "")));
        join_all(twice).await;
        let (claimed, outcome) = tokio::join!(claim(&releaser, 1, 9), apply(&other, cancel("a")));
        let cancelled = matches!(outcome, Outcome::Removed(..));
        assert_eq!(claimed.len() + usize::from(cancelled), 1, "{outcome:?}");
    }
}

#[tokio::test]
async fn a_setting_holds_on_every_instance_once_it_is_answered() {
    let database = Database::new().await;
    let stores = join_all((0..3).map(|_| instance(&database))).await;
    let values = [Some("topic"), None, Some("direct"), Some("fanout")];
    for (store, value) in stores.iter().cycle().zip(values.repeat(3)) {
        apply(store, mark(value, false)).await;
        for store in &stores {
            let found = store.config().setting::<Mark>(&target());
            assert_eq!(found, value.map(mark_of));
        }
    }
}

#[tokio::test]
async fn an_ack_counter_guards_cancels_on_every_instance_and_is_no_change_of_settings() {
    let database = Database::new().await;
    let (reading, other) = (instance(&database).await, instance(&database).await);
    let version = "SELECT settings_version FROM xdelay.store";
    let before = database.sql(version).await;
    for tag in 1..20 {
        apply(&reading, set_acked(Some(tag - 1))).await;
        apply(&reading, delivered(tag, named("a", 1, ""))).await;
        assert_eq!(apply(&other, cancel("a")).await, Outcome::Unacked);
        apply(&reading, set_acked(Some(tag))).await;
        let cancelled = apply(&other, cancel("a")).await;
        assert!(matches!(cancelled, Outcome::Removed(..)));
    }
    assert_eq!(database.sql(version).await, before);
}

#[tokio::test]
async fn a_silent_instance_loses_its_claims_and_knows_that_its_settings_are_stale() {
    let database = Database::new().await;
    let proxy = Proxy::to(database.port).await;
    let silent = instance(&database.via(proxy.port)).await;
    let other = instance(&database).await;
    set_can_release(&silent, true).await;
    apply(&silent, mark(Some("topic"), false)).await;
    add(&silent, named("a", 1, "a")).await;
    let sequence = claim(&silent, 1, 1).await[0].stored.sequence;

    proxy.black_hole();
    let in_doubt = false;
    let late = silent.submit(vec![Command::Unclaim { sequence, in_doubt }]);
    apply(&other, mark(None, false)).await;
    assert!(!silent.config().is_current());
    set_can_release(&other, true).await;
    assert!(claim(&other, 1, 1).await[0].stored.in_doubt);

    proxy.restore();
    assert!(late.await.is_err());
    await_health(&silent, true).await;
    assert_eq!(silent.config().settings::<Mark>(), []);
    let again = apply(&silent, Command::Unclaim { sequence, in_doubt }).await;
    assert_eq!(again, Outcome::Missing);
}

#[tokio::test]
async fn nothing_is_answered_that_the_standby_lacks_and_its_promotion_loses_nothing() {
    let mut primary = Postgres::start("").await;
    let database = primary.create().await;
    // The store must not take these defaults.
    let hasty = format!(
        "ALTER DATABASE {0} SET synchronous_commit = off;
        ALTER DATABASE {0} SET client_min_messages = error",
        database.name
    );
    database.sql(&hasty).await;
    let mut standby = primary.standby().await;
    primary.configure("synchronous_standby_names = '*'");
    tokio::join!(primary.restart(), standby.restart());
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", standby.port, primary.port);
    let url = format!("postgres://xdelay@{hosts}/{}", database.name);
    let store = connect(&url, None).await.unwrap();
    let commits = (0..50).map(|due_ms| store.submit(vec![schedule(record(due_ms, "safe"))]));
    try_join_all(commits).await.unwrap();

    standby.crash().await;
    let unsafe_commit = store.submit(vec![schedule(record(1, "unsafe"))]);
    let stop_waiting =
        "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    let waited = async || database.sql(stop_waiting).await == "t";
    eventually("a commit to wait for the standby", waited).await;
    assert!(unsafe_commit.await.is_err());

    primary.crash().await;
    assert!(store.target_stats().await.is_err());
    standby.restart().await;
    standby.promote().await;
    await_health(&store, true).await;
    assert_eq!(bodies(&export(&store).await), ["safe"; 50]);
}

#[tokio::test]
async fn tls_and_logins_follow_the_url() {
    let mut postgres = Postgres::stopped("ssl = on").await;
    let identity = |name: &str| rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    let (server, stranger) = (identity("localhost"), identity("localhost"));
    let authority = postgres.give("server.crt", &server.cert.pem());
    let wrong = postgres.give("wrong.crt", &stranger.cert.pem());
    postgres.give("server.key", &server.signing_key.serialize_pem());
    let rules = "hostssl all app 127.0.0.1/32 scram-sha-256\nhost all xdelay 127.0.0.1/32 trust";
    postgres.give("pg_hba.conf", rules);
    postgres.restart().await;
    // The role has rights to its own schema only.
    let role = "CREATE ROLE app LOGIN PASSWORD 'p@ss'; CREATE SCHEMA xdelay AUTHORIZATION app";
    postgres.database("postgres").sql(role).await;

    let (port, authority, wrong) = (postgres.port, authority.display(), wrong.display());
    let url = |host, query: &str| format!("postgres://app:p%40ss@{host}:{port}/postgres?{query}");
    let full = format!("sslmode=verify-full&sslrootcert={authority}");
    for url in [
        url("127.0.0.1", ""),
        url("127.0.0.1", "sslmode=require&channel_binding=require"),
        url(
            "127.0.0.1",
            &format!("sslmode=verify-ca&sslrootcert={authority}"),
        ),
        url("localhost", &full),
    ] {
        add(&connect(&url, None).await.expect(&url), record(1, "")).await;
    }
    for (url, cause) in [
        (url("127.0.0.1", &full), "not valid for name"),
        (url("127.0.0.1", "sslmode=verify-full"), "certificate"),
        (
            url("127.0.0.1", &format!("sslmode=require&sslrootcert={wrong}")),
            "certificate",
        ),
        (url("127.0.0.1", "sslmode=disable"), "no encryption"),
        (
            url("127.0.0.1", "password=other"),
            "password authentication failed",
        ),
        (url("127.0.0.1", "dbname=none"), "does not exist"),
    ] {
        let refusal = refusal(&url).await;
        assert!(refusal.contains(cause), "{url}: {refusal}");
    }
}
