//! These tests cover what the PostgreSQL store does to its tables: the migration, and the bodies.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::support::{output_of, within};

/// Waits until the server has ended every other connection, and so has counted what those did.
async fn await_idle(database: &Database) {
    let others = "SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND application_name LIKE 'xdelay%'";
    let is_idle = async || database.sql(others).await == "0";
    eventually("the store's connections to end", is_idle).await;
}

#[tokio::test]
async fn a_listing_a_retry_and_a_reschedule_neither_read_nor_write_a_body() {
    let database = Database::new().await;
    let home = Home::Database(database.clone());
    let body_pages_touched = async |store: Store| {
        drop(store);
        await_idle(&database).await;
        let touched = "SELECT toast_blks_read + toast_blks_hit FROM pg_statio_user_tables
            WHERE relname = 'messages'";
        database.sql(touched).await.parse::<u64>().unwrap()
    };
    let body = "x".repeat(1 << 20);
    let store = home.open().await;
    let receipt = add(&store, named("a", 1, &body)).await;
    let after_add = body_pages_touched(store).await;

    // A retry needs a claim, which has to read the body. This measures what that costs.
    let store = home.open().await;
    claim(&store, 1, 1).await;
    let after_claim = body_pages_touched(store).await;
    let claim_cost = after_claim - after_add;
    assert!(claim_cost > 100);

    let store = home.open().await;
    let Stored {
        sequence,
        mut record,
        ..
    } = claim(&store, 1, 1).await.remove(0).stored;
    (record.target, record.id) = (target().dead_letters(), None);
    record.envelope = envelope("failed");
    let retry = Command::Defer {
        sequence,
        record: record.clone(),
        in_doubt: false,
    };
    assert_eq!(apply(&store, retry).await, Outcome::Applied);
    let sooner = Command::Reschedule { receipt, due_ms: 0 };
    assert_eq!(apply(&store, sooner).await, Outcome::Applied);
    let everything = ListQuery {
        targets: TargetFilter::default(),
        from: Position::default(),
        until_ms: u64::MAX,
        max_messages: 9,
        max_bytes: usize::MAX,
    };
    let listed = store.list(everything).await.unwrap().messages.remove(0);
    assert_eq!(
        (&listed.record.envelope, listed.body_bytes),
        (&record.envelope, body.len())
    );
    let found = store.find(MessageKey::Receipt(receipt)).await.unwrap();
    assert_eq!(found, Some(listed));
    assert_eq!(body_pages_touched(store).await - after_claim, claim_cost);

    assert!(bodies(&export(&home.open().await).await) == [body]);
}

/// Loads the sample of schema 1, and gives it one ack counter and one that has been cleared.
async fn schema_1() -> Database {
    let (dir, database) = (scratch_dir(), Database::new().await);
    let sample = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/formats/postgres-1.tar.gz"
    );
    let mut tar = tokio::process::Command::new("tar");
    output_of(tar.args(["-xzf", sample]).current_dir(dir.path())).await;
    database.load(&dir.path().join("dump.sql")).await;
    let counters = r"INSERT INTO xdelay.settings VALUES
        ('\x03', '/', 'ffffffffffffffff', '\x0000000000000102', 1),
        ('\x03', '/', '0000000000000007', NULL, 1)";
    database.sql(counters).await;
    database
}

/// Relays one connection, and cuts it as soon as the client's write number `last` has gone through.
async fn relay_until(listener: TcpListener, upstream_port: u16, last: usize) {
    let mut client = listener.accept().await.unwrap().0;
    let upstream = TcpStream::connect(("127.0.0.1", upstream_port)).await;
    let mut upstream = upstream.unwrap();
    client
        .set_nodelay(true)
        .and(upstream.set_nodelay(true))
        .unwrap();
    let ((mut requests, mut to_client), (mut replies, mut to_server)) =
        (client.split(), upstream.split());
    let forward_requests = async {
        let mut buffer = vec![0; 1 << 20];
        for _ in 0..=last {
            let length = requests.read(&mut buffer).await.unwrap();
            to_server.write_all(&buffer[..length]).await.unwrap();
        }
    };
    tokio::select! {
        () = forward_requests => {}
        _ = tokio::io::copy(&mut replies, &mut to_client) => panic!("the server hung up"),
    }
}

#[tokio::test]
async fn a_migration_that_is_cut_off_at_any_step_changes_nothing_and_the_next_one_completes() {
    let database = schema_1().await;
    let before = database.dump().await;
    let mut cuts = 0;
    while database.sql("SELECT version FROM xdelay.store").await == "1" {
        assert!(database.dump().await == before, "after cut {cuts}");
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = database.via(listener.local_addr().unwrap().port()).url();
        let attempt = async {
            tokio::select! {
                () = relay_until(listener, database.port, cuts) => {}
                opened = connect(&url, None) => panic!("not cut off: {:?}", opened.err()),
            }
        };
        within("the cut", attempt).await;
        await_idle(&database).await;
        cuts += 1;
    }
    assert!(cuts > 20, "only {cuts} steps");

    let undisturbed = Home::Database(schema_1().await).open().await;
    let store = Home::Database(database.clone()).open().await;
    let messages = export(&store).await;
    assert_eq!(messages.len(), 1_009);
    assert!(messages == export(&undisturbed).await);
    let stats = store.target_stats().await.unwrap();
    let bytes = messages.iter().map(|it| it.stored.size() as u64);
    assert_eq!(
        stats.iter().map(|it| it.bytes).sum::<u64>(),
        bytes.sum::<u64>()
    );
    assert_eq!(store.intake_readers("/".into()).await.unwrap(), [reader()]);
    assert_eq!(
        database.sql("SELECT tag FROM xdelay.ack_counters").await,
        "258"
    );
}
