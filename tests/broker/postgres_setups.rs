//! These tests use PostgreSQL servers with unusual settings, and servers that other work keeps
//! busy.

use std::fs;

use tokio::process::Command;

use crate::gateway::*;
use crate::support::*;

async fn assert_works(vhost: &Vhost, url: &str) {
    let setup = Sidecar::on(vhost).env("XDELAY_POSTGRES_URL", url);
    let mut rig = Rig::start(vhost, setup).await;
    rig.assert_idle().await;
}

#[tokio::test]
async fn a_database_that_publishes_all_its_tables_works() {
    let (vhost, database) = tokio::join!(Vhost::new(), Database::new());
    database
        .sql("CREATE PUBLICATION everything FOR ALL TABLES")
        .await;
    assert_works(&vhost, &database.url()).await;
}

#[tokio::test]
async fn every_kind_of_session_is_taken_and_an_unknown_parameter_is_named() {
    let (vhost, database) = tokio::join!(Vhost::new(), Database::new());
    let url = |query: &str| format!("{}?{query}", database.url());
    assert_works(&vhost, &url("target_session_attrs=primary")).await;
    for kind in [
        "any",
        "read-write",
        "read-only",
        "standby",
        "prefer-standby",
    ] {
        let url = url(&format!("target_session_attrs={kind}"));
        assert!(xdelay::store::postgres::Address::parse(&url).is_ok());
    }
    for name in ["target_session_attrs", "pool_size"] {
        let setup = Sidecar::on(&vhost).env("XDELAY_POSTGRES_URL", url(&format!("{name}=hunter2")));
        let mut sidecar = setup.spawn();
        assert!(!sidecar.process.exited().await.success());
        let logs = sidecar.logs();
        assert!(logs.contains(name) && !logs.contains("hunter2"), "{logs}");
    }
}

#[tokio::test]
async fn a_certificate_made_by_the_manual_works_under_the_default_sslmode() {
    let (mut postgres, folder) = (Postgres::stopped("ssl = on").await, scratch_dir());
    // Before OpenSSL 3.2, the last command makes a certificate of X.509 version 1.
    for line in [
        "req -new -x509 -nodes -out root.crt -keyout root.key -subj /CN=root",
        "req -new -nodes -out server.csr -keyout server.key -subj /CN=localhost",
        "x509 -req -in server.csr -text -CA root.crt -CAkey root.key -CAcreateserial -out server.crt",
    ] {
        let mut openssl = Command::new("openssl");
        output_of(openssl.args(line.split(' ')).current_dir(&folder)).await;
    }
    for name in ["server.crt", "server.key"] {
        postgres.give(name, &fs::read_to_string(folder.path().join(name)).unwrap());
    }
    postgres.give("pg_hba.conf", "hostssl all all 127.0.0.1/32 trust");
    for version in ["TLSv1.3", "TLSv1.2"] {
        postgres.configure(&format!("ssl_max_protocol_version = '{version}'"));
        postgres.restart().await;
        assert_works(&Vhost::new().await, &postgres.create().await.url()).await;
    }
}

#[tokio::test]
async fn a_large_transaction_on_a_busy_server_fails_no_other_publisher() {
    const COUNT: usize = 10_000;
    let (vhost, database) = tokio::join!(Vhost::new(), Database::new());
    let instance = || Sidecar::on(&vhost).env("XDELAY_POSTGRES_URL", database.url());
    let gated = Gated::start(&vhost, instance()).await;
    let peer = Gated::start(&vhost, instance()).await;
    // The server takes longer over a large insert than a commit usually may.
    let slow_down = "
        CREATE FUNCTION busy() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_sleep(13) FROM added HAVING count(*) > 1000; RETURN NULL; END';
        CREATE TRIGGER busy AFTER INSERT ON xdelay.messages REFERENCING NEW TABLE AS added
            EXECUTE FUNCTION busy()";
    database.sql(slow_down).await;
    let channel = gated.client.connection.create_channel().await.unwrap();
    channel.tx_select().await.unwrap();
    let headers = table([("x-delay", HOUR_MS.into())]);
    for _ in 0..COUNT {
        let properties = lapin::BasicProperties::default().with_headers(headers.clone());
        let options = Default::default();
        let publish = channel.basic_publish("later".into(), "q".into(), options, b"", properties);
        publish.await.unwrap();
    }
    let neighbour = gated.gateway.client().await;
    let others = async {
        let busy = "SELECT count(*) FROM pg_stat_activity
            WHERE datname = current_database() AND wait_event = 'PgSleep'";
        eventually("the insert", async || database.sql(busy).await == "1").await;
        let message = || later().delay(HOUR_MS);
        tokio::join!(neighbour.send(message()), peer.client.send(message()));
    };
    tokio::join!(channel.tx_commit(), others).0.unwrap();
    gated.assert_pending(COUNT + 2).await;
}
