//! These tests check that the metrics count every event.

use crate::gateway::*;
use crate::support::*;

async fn scrape_as_prometheus(sidecar: &Sidecar) -> Metrics {
    let request = ureq::get(sidecar.url("/metrics")).config().proxy(None);
    let request = request
        .build()
        .header("X-Prometheus-Scrape-Timeout-Seconds", "10");
    let scrape = || request.call().unwrap().body_mut().read_to_string().unwrap();
    Metrics(tokio::task::spawn_blocking(scrape).await.unwrap())
}

#[tokio::test]
async fn every_counter_reads_zero_before_its_first_event() {
    let gated = Gated::new().await;
    let metrics = gated.sidecar.metrics().await;
    for series in [
        r#"xdelay_gateway_refusals_total{code="406"}"#,
        r#"xdelay_accepted_total{exchange="later"}"#,
        r#"xdelay_release_failures_total{exchange="later",reason="unroutable"}"#,
    ] {
        assert_eq!(metrics.find(series), Some(0.0), "{series}");
    }

    // The sidecar does not know this target before its first message.
    scrape_as_prometheus(&gated.sidecar).await;
    gated.direct.send(Message::to("q")).await;
    let series = [
        "accepted_total",
        "released_total",
        "release_lag_seconds_count",
    ]
    .map(|name| format!(r#"xdelay_{name}{{exchange=""}}"#));
    for series in &series {
        gated.sidecar.await_metric(series, 1).await;
    }
    for value in [0.0, 1.0] {
        let metrics = scrape_as_prometheus(&gated.sidecar).await;
        assert_eq!(
            series.each_ref().map(|it| metrics.find(it)),
            [Some(value); 3]
        );
    }
}

#[tokio::test]
async fn warnings_that_the_log_leaves_out_are_counted() {
    const SUPPRESSED: &str = "xdelay_log_suppressed_total";
    let gated = Gated::new().await;
    assert_eq!(gated.sidecar.metrics().await.find(SUPPRESSED), Some(0.0));
    for _ in 0..8 {
        let client = gated.gateway.client().await;
        let publish = client
            .publish(later().header("x-delay", text("soon")))
            .await;
        assert!(publish.unwrap().await.is_err());
    }
    gated.sidecar.await_metric(SUPPRESSED, 3).await;
    assert_eq!(gated.sidecar.logs().matches("refused a client").count(), 5);
}
