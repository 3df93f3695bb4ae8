//! These tests cover TLS between clients and the gateway.

use std::fs;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use xdelay::amqp::PROTOCOL_HEADER;

use super::*;

pub type Identity = rcgen::CertifiedKey<rcgen::KeyPair>;

pub fn identity() -> Identity {
    rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap()
}

pub async fn connect(
    port: u16,
    server: &Identity,
    client: Option<&Identity>,
) -> std::io::Result<tokio_rustls::client::TlsStream<TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(server.cert.der().clone()).unwrap();
    let provider = xdelay::tls::tls_provider().into();
    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_root_certificates(roots);
    let config = match client {
        None => config.with_no_client_auth(),
        Some(it) => {
            let key = it.signing_key.serialize_der().try_into().unwrap();
            config
                .with_client_auth_cert(vec![it.cert.der().clone()], key)
                .unwrap()
        }
    };
    let socket = TcpStream::connect(("127.0.0.1", port)).await?;
    let connector = TlsConnector::from(Arc::new(config));
    connector
        .connect("localhost".try_into().unwrap(), socket)
        .await
}

#[tokio::test]
async fn clients_connect_by_tls_and_a_new_certificate_needs_no_restart() {
    let (vhost, keys, port) = (Vhost::new().await, scratch_dir(), free_port());
    let [old, new, client] = [(); 3].map(|()| identity());
    let write = |name: &str, pem: String| fs::write(keys.path().join(name), pem).unwrap();
    write("cert", old.cert.pem());
    write("key", old.signing_key.serialize_pem());
    write("client-ca", client.cert.pem());
    let flag = |name| format!("--gateway-{name}-file={}", keys.path().join(name).display());
    let setup = Sidecar::on(&vhost).args(["cert", "key", "client-ca"].map(flag));
    let _sidecar = setup
        .args([format!("--gateway-listen=127.0.0.1:{port}")])
        .start()
        .await;

    let is_served = async |server, client| {
        let mut stream = connect(port, server, client).await?;
        stream.write_all(PROTOCOL_HEADER).await?;
        stream.read_u8().await
    };
    assert!(is_served(&old, None).await.is_err());

    // The test's client speaks plain AMQP into this tunnel.
    let mut secured = connect(port, &old, Some(&client)).await.unwrap();
    let tunnel = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let gateway = vhost.via(tunnel.local_addr().unwrap().port());
    tokio::spawn(async move {
        let (mut plain, _) = tunnel.accept().await.unwrap();
        tokio::io::copy_bidirectional(&mut plain, &mut secured).await
    });
    let application = gateway.client().await;

    write("cert", new.cert.pem());
    is_served(&old, Some(&client)).await.unwrap();
    write("key", new.signing_key.serialize_pem());
    is_served(&new, Some(&client)).await.unwrap();
    assert!(is_served(&old, Some(&client)).await.is_err());

    application
        .exchange("later", PLUGIN_TYPE, routing("fanout"))
        .await;
    let mut inbox = application.inbox("q").await;
    application.bind("q", "later", "").await;
    let sent = now_ms();
    application
        .send(later().delay(200).body(vec![7; 500_000]))
        .await;
    assert_delayed(&inbox.next().await, sent, 200);
}

#[tokio::test]
async fn a_gateway_that_shows_the_broker_a_certificate_asks_for_one_unless_told_not_to() {
    let (keys, own) = (scratch_dir(), identity());
    let [cert, key] = ["cert", "key"].map(|name| keys.path().join(name));
    fs::write(&cert, own.cert.pem()).unwrap();
    fs::write(&key, own.signing_key.serialize_pem()).unwrap();
    let with_certificate = || {
        Sidecar::at(&format!("amqps://localhost:{}", free_port()))
            .env("XDELAY_AMQP_CERT_FILE", &cert)
            .env("XDELAY_AMQP_KEY_FILE", &key)
            .env("XDELAY_GATEWAY_LISTEN", "127.0.0.1:0")
    };
    let with_tls = || {
        with_certificate()
            .env("XDELAY_GATEWAY_CERT_FILE", &cert)
            .env("XDELAY_GATEWAY_KEY_FILE", &key)
    };
    for setup in [with_certificate(), with_tls()] {
        let mut sidecar = setup.spawn();
        assert!(!sidecar.process.exited().await.success());
        assert!(sidecar.logs().contains("--gateway-client-ca-file"));
    }
    for setup in [
        with_tls().env("XDELAY_GATEWAY_CLIENT_CA_FILE", &cert),
        with_certificate().args(["--gateway-allow-no-client-cert"]),
        with_certificate().args(["--gateway-listen="]),
    ] {
        setup.spawn().await_log("xdelay started").await;
    }
}
