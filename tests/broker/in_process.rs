//! Starts and stops a `Sidecar` inside the test's process, from options and not from flags.

use std::path::Path;

use xdelay::broker::{Endpoint, Url};
use xdelay::sidecar::{Options, Sidecar};
use xdelay::{intake, policy};

use crate::support::{Vhost, scratch_dir};

fn options(vhost: &Vhost, data_dir: &Path) -> Options {
    let urls = Url::parse_list(&vhost.url()).unwrap();
    let endpoint = Endpoint::new(urls, Default::default()).unwrap();
    Options {
        vhosts: vec![endpoint.vhost().into()],
        endpoint,
        data_dir: data_dir.into(),
        postgres: None,
        max_store_bytes: None,
        defaults: policy::Defaults {
            max_delay_ms: 60_000,
            release_rate: None,
            release_attempts: 1,
            retry_backoff_ms: vec![1000],
        },
        policies: None,
        http_listen: "127.0.0.1:0".into(),
        token: Default::default(),
        gateway: None,
        management: None,
        intake: intake::Options {
            has_intake: true,
            fronts: Vec::new(),
        },
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_start_on_one_folder_fails_and_leaves_the_address_of_the_first() {
    let (vhost, dir) = (Vhost::new().await, scratch_dir());
    let address = || std::fs::read_to_string(dir.path().join("admin-address")).unwrap();
    let first = Sidecar::start(options(&vhost, dir.path())).await.unwrap();
    let before = address();

    let second = Sidecar::start(options(&vhost, dir.path())).await;
    let error = second.err().unwrap().to_string();
    assert!(error.starts_with("cannot use the data folder"), "{error}");
    assert_eq!(address(), before);
    first.stop().await.unwrap();
}
