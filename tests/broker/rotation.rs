//! These tests replace secrets and certificates while the sidecar runs.

use std::fs;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::hmac;
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

const KEPT: &str = "keeping the last good value";

async fn await_lines(sidecar: &Sidecar, needle: &str, count: usize) {
    let has_them = async || sidecar.logs().matches(needle).count() >= count;
    eventually(needle, has_them).await;
}

#[tokio::test]
async fn a_new_broker_password_is_used_and_a_half_written_file_is_not() {
    let (vhost, folder) = (Vhost::new().await, scratch_dir());
    let (mut user, proxy) = (vhost.user("").await, Proxy::to(vhost.port).await);
    let (file, proxied) = (folder.path().join("url"), vhost.via(proxy.port));
    fs::write(&file, proxied.url_as(&user)).unwrap();
    let mut rig = Rig::start(&vhost, Sidecar::setup().env("XDELAY_AMQP_URL_FILE", &file)).await;

    user.password = "hunter2".into();
    let account = json!({ "password": user.password, "tags": "" });
    vhost
        .management
        .put(&format!("users/{}", user.name), account)
        .await;
    let url = proxied.url_as(&user);
    fs::write(&file, &url).unwrap();
    proxy.cut();
    rig.assert_idle().await;

    // The second of these is a valid URL, with another port.
    for end in [url.find('@').unwrap(), url.rfind('/').unwrap() - 1, 0] {
        let before = rig.sidecar.logs().matches(KEPT).count();
        fs::write(file.with_extension("new"), &url[..end]).unwrap();
        fs::rename(file.with_extension("new"), &file).unwrap();
        await_lines(&rig.sidecar, KEPT, before + 1).await;
    }
    proxy.cut();
    rig.client.send(Message::to("q").body("last")).await;
    rig.inbox.before("last").await;
    assert!(!rig.sidecar.logs().contains("hunter2"));
}

#[tokio::test]
async fn sighup_reloads_and_the_admin_token_follows_its_file() {
    let mut rig = Rig::new().await;
    let file = rig.sidecar.setup.data_dir.join("admin-token");
    let (old, new) = (rig.sidecar.token(), "hunter2-hunter2-hunter2");
    let url = rig.sidecar.url("/api/v1/status");
    let works = async |token: &str| {
        let authorization = format!("Bearer {token}");
        let response = request("GET", &url, Some(&authorization), None).await;
        response.unwrap().status == 200
    };
    for half in ["", "hunter2"] {
        fs::write(&file, half).unwrap();
        assert!(works(&old).await && !works(half).await);
    }
    fs::write(&file, new).unwrap();
    assert!(works(new).await && !works(&old).await);

    let reloads = rig.sidecar.logs().matches("reloaded").count();
    rig.sidecar.process.signal(Signal::HUP);
    await_lines(&rig.sidecar, "reloaded", reloads + 1).await;
    rig.assert_idle().await;
    let logs = rig.sidecar.logs();
    assert!(logs.contains(KEPT) && !logs.contains("hunter2"), "{logs}");
}

#[tokio::test]
async fn postgres_gets_a_new_password_and_a_new_authority() {
    let mut postgres = Postgres::stopped("ssl = on").await;
    let folder = scratch_dir();
    let [file, authority] = ["url", "ca.pem"].map(|name| folder.path().join(name));
    let certify = |postgres: &Postgres| {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        postgres.give("server.crt", &identity.cert.pem());
        postgres.give("server.key", &identity.signing_key.serialize_pem());
        fs::write(&authority, identity.cert.pem()).unwrap();
    };
    certify(&postgres);
    let rules = "hostssl all app 127.0.0.1/32 scram-sha-256\nhost all xdelay 127.0.0.1/32 trust";
    postgres.give("pg_hba.conf", rules);
    postgres.restart().await;
    let (database, port) = (postgres.database("postgres"), postgres.port);
    let write_url = |password: &str| {
        let query = format!("sslmode=verify-full&sslrootcert={}", authority.display());
        let url = format!("postgres://app:{password}@127.0.0.1:{port}/postgres?{query}");
        fs::write(&file, url).unwrap();
    };
    database
        .sql("CREATE ROLE app LOGIN SUPERUSER PASSWORD 'first'")
        .await;
    write_url("first");
    let vhost = Vhost::new().await;
    let setup = Sidecar::on(&vhost).env("XDELAY_POSTGRES_URL_FILE", &file);
    let mut rig = Rig::start(&vhost, setup).await;

    database.sql("ALTER ROLE app PASSWORD 'hunter2'").await;
    write_url("hunter2");
    postgres.crash().await;
    rig.sidecar.unready().await;
    certify(&postgres);
    postgres.restart().await;
    rig.assert_idle().await;
    assert!(!rig.sidecar.logs().contains("hunter2"));
}

#[tokio::test]
async fn open_connections_get_a_new_oauth_token_and_survive_a_bad_one() {
    const KEY: &[u8] = b"a key for signing the test's tokens";
    let encode = |bytes: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(bytes);
    let config = "auth_backends.1 = internal\nauth_backends.2 = rabbit_auth_backend_oauth2";
    let setup = Broker::private().plugin("rabbitmq_auth_backend_oauth2");
    let mut broker = setup.config(config).stopped();
    let advanced = format!(
        r#"[{{rabbitmq_auth_backend_oauth2, [{{resource_server_id, <<"rabbitmq">>}},
            {{key_config, [{{signing_keys, #{{<<"key">> => {{map, #{{<<"kty">> => <<"oct">>,
                <<"alg">> => <<"HS256">>, <<"k">> => <<"{}">>}}}}}}}}]}}]}}]."#,
        encode(KEY)
    );
    fs::write(broker.dir().join("advanced.config"), advanced).unwrap();
    broker.restart().await;
    let (vhost, file) = (broker.vhost().await, broker.dir().join("url"));
    let write_token = |key: &[u8], writable: &str| {
        let scope = ["configure:*/*", "read:*/*", writable].map(|it| format!("rabbitmq.{it}"));
        let expiry = (now_ms() + HOUR_MS) / 1000;
        let claims = json!({ "sub": "xdelay", "aud": "rabbitmq", "exp": expiry, "scope": scope });
        let parts = [json!({ "alg": "HS256", "kid": "key" }), claims];
        let signed = parts.map(|it| encode(it.to_string().as_bytes())).join(".");
        let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), signed.as_bytes());
        let password = format!("{signed}.{}", encode(signature.as_ref()));
        let name = "xdelay".into();
        fs::write(&file, vhost.url_as(&User { name, password })).unwrap();
    };
    write_token(KEY, "write:*/x-delayed*");
    let mut rig = Rig::start(&vhost, Sidecar::setup().env("XDELAY_AMQP_URL_FILE", &file)).await;
    rig.fanout("orders").await;

    write_token(b"another key", "write:*/*");
    rig.sidecar.await_log("keeps its earlier token").await;
    // Only this token allows a release to the exchange.
    write_token(KEY, "write:*/*");
    let updates = async || broker.process().log().matches("updated secret").count() >= 2;
    eventually("the broker to have the token", updates).await;
    rig.client.send(Message::to("").target("orders")).await;
    rig.inbox.next().await;
    let logs = rig.sidecar.logs();
    assert!(!logs.contains("eyJ"), "{logs}");
    assert!(!broker.process().log().contains("Secret update"));
}
