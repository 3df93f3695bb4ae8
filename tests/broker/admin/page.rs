//! These tests cover the built-in page. `scripts/test-page` runs those that need a browser.

use serde_json::json;

use super::webdriver::Browser;
use super::{ONE_ATTEMPT, fields, named};
use crate::support::*;

const MARKUP: &str = r#"<img src=x onerror="alert(1)">'&amp;</pre></td>"#;

fn marked_up(delay_ms: i64) -> Message {
    let message = named(MARKUP, delay_ms)
        .target(MARKUP)
        .header(MARKUP, text(MARKUP));
    message.header("x-delay-routing-key", text(MARKUP))
}

async fn sign_in(sidecar: &Sidecar) -> Browser {
    let browser = Browser::start().await;
    browser.open(&sidecar.url("/")).await;
    browser.fill("token", "wrong").await;
    browser.click("Sign in").await;
    browser.assert_shows("That is not the token").await;
    browser.screenshot("sign-in").await;
    browser
        .fill("token", &format!(" {} ", sidecar.token()))
        .await;
    browser.click("Sign in").await;
    browser.complaints().await;
    browser
}

#[tokio::test]
async fn the_page_needs_the_token_escapes_markup_and_takes_only_its_own_forms() {
    let rig = Rig::with(ONE_ATTEMPT).await;
    let sidecar = &rig.sidecar;
    rig.schedule([marked_up(0)]).await;
    rig.await_dead_letters(1).await;
    rig.schedule([marked_up(HOUR_MS)]).await;
    let pending = sidecar.pending("due_after=now").await;
    let detail = format!("/messages/{}", fields(&pending, "receipt")[0]);
    let bearer = format!("Bearer {}", sidecar.token());
    for path in [
        "/",
        &detail,
        "/dead",
        "/?due_after=%3Cimg%20src%3Dx%20onerror",
    ] {
        let locked = sidecar.get(path).await;
        assert!(
            locked.status == 401 && !locked.body.contains("onerror"),
            "{locked:?}"
        );
        let page = request("GET", &sidecar.url(path), Some(&bearer), None)
            .await
            .unwrap();
        assert!(
            page.body.contains("onerror") && !page.body.contains("<img"),
            "{page:?}"
        );
    }

    let agent = ureq::Agent::config_builder()
        .proxy(None)
        .build()
        .new_agent();
    for path in [
        &format!("{detail}/cancel"),
        &format!("{detail}/release"),
        "/dead",
    ] {
        let post = agent
            .post(sidecar.url(path))
            .header("authorization", &bearer);
        let refusal = post.send_form([("proof", "AAAA")]).unwrap_err();
        assert!(matches!(refusal, ureq::Error::StatusCode(403)), "{refusal}");
    }
    assert_eq!(sidecar.pending("due_after=30m").await.len(), 1);
}

#[tokio::test]
#[ignore = "needs Chromium: run scripts/test-page"]
async fn in_a_browser_an_operator_finds_cancels_releases_and_replays() {
    let mut rig = Rig::with(ONE_ATTEMPT).await;
    let browser = sign_in(&rig.sidecar).await;
    browser.assert_shows("Nothing is pending").await;
    browser.screenshot("empty").await;
    browser.click("Dead letters").await;
    browser.assert_shows("There are none").await;

    fill_shop(&rig).await;
    browser.click("Pending").await;
    browser.screenshot("page").await;
    assert_eq!(browser.texts("#pending").await, ["7,200"]);
    assert_eq!(
        browser.texts("#exchanges td.number:nth-child(3)").await,
        ["4,800", "1,800", "600"]
    );
    assert!(browser.texts("#totals").await[0].contains("later: 600"));
    let bars = "[...document.querySelectorAll('.chart a')].map(it => +it.title.split(' ')[0].replace(',', '')).reduce((a, b) => a + b)";
    assert_eq!(browser.evaluate(bars).await, 6600);
    browser.click("30 days").await;
    assert_eq!(browser.evaluate(bars).await, 7200);
    browser.click("trials").await;
    assert_eq!(browser.evaluate(bars).await, 0);
    let first_page = browser.texts("#messages td:nth-child(3)").await;
    browser.click("Later messages").await;
    let second_page = browser.texts("#messages td:nth-child(3)").await;
    assert_eq!([&first_page[24], &second_page[0]], ["trial-24", "trial-25"]);
    browser.click("Clear filters").await;
    browser.resize(390, 1200).await;
    browser.screenshot("phone").await;
    assert_eq!(
        browser
            .evaluate("document.documentElement.scrollWidth")
            .await,
        390
    );
    browser.resize(1240, 1000).await;

    for (id, button) in [("order-42", "Cancel message"), ("order-43", "Release now")] {
        browser.fill("id", id).await;
        browser.click("Search").await;
        browser.follow("css selector", "#messages a").await;
        browser.assert_shows("application/json").await;
        browser.screenshot("message").await;
        browser.click(button).await;
        assert_eq!(browser.texts("[role=status]").await.len(), 1);
    }
    assert_eq!(
        rig.inbox.next().await.header_text("x-delayed-id"),
        "order-43"
    );
    assert!(rig.sidecar.pending("id=order-42").await.is_empty());

    rig.fanout("invoices").await;
    browser.click("Dead letters").await;
    browser.screenshot("dead").await;
    browser.click("Replay").await;
    assert_eq!(rig.inbox.next().await.text(), "invoice-1");
    browser.click("Replay these 2").await;
    assert_eq!(rig.inbox.before("invoice-3").await.len(), 1);
    browser.assert_shows("There are none").await;
    assert_eq!(browser.complaints().await, json!([]));

    browser.click("Sign out").await;
    browser.open(&rig.sidecar.url("/dead")).await;
    assert_eq!(browser.texts("h1").await, ["Sign in"]);
}

#[tokio::test]
#[ignore = "needs Chromium: run scripts/test-page"]
async fn in_a_browser_publishers_text_stays_text_and_a_pause_shows_its_lag() {
    let rig = Rig::with(ONE_ATTEMPT).await;
    rig.schedule([marked_up(0)]).await;
    rig.await_dead_letters(1).await;
    rig.sidecar.ask(&["pause"]).await;
    rig.schedule([marked_up(0), named(&"long".repeat(60), 0)])
        .await;
    let browser = sign_in(&rig.sidecar).await;
    browser.assert_shows("All releases are paused").await;
    assert_ne!(browser.texts("#lag").await, ["none"]);
    browser.screenshot("paused").await;

    browser.fill("id", MARKUP).await;
    browser.click("Search").await;
    assert_eq!(browser.texts("#messages td").await[2..5], [MARKUP; 3]);
    assert_eq!(
        browser
            .evaluate("document.querySelector('[name=id]').value")
            .await,
        MARKUP
    );
    browser.follow("css selector", "#messages a").await;
    assert_eq!(browser.texts("#body").await, [MARKUP]);
    browser.click("Dead letters").await;
    browser.follow("css selector", "#dead a").await;
    assert_eq!(browser.texts("#body").await, [MARKUP]);
    assert_eq!(browser.evaluate("document.cookie").await, "");
    assert_eq!(browser.complaints().await, json!([]));
}

/// Schedules a shop's day: orders to close, reminders with two peaks, and trials that end later.
async fn fill_shop(rig: &Rig) {
    let start_ms = now_ms() + HOUR_MS / 6;
    let message = |exchange: &str, key: &str, id: String, hours: f64| {
        let message = named(&id, 0).until(start_ms + (hours * HOUR_MS as f64) as i64);
        message
            .target(exchange)
            .body(json!({ "id": id }).to_string())
            .header("x-delay-routing-key", text(key))
            .with(|it| it.with_content_type("application/json".into()))
    };
    let mut random = fastrand::Rng::with_seed(1);
    let reminders = (0..4800).map(|number| {
        let spread: f64 = (0..3).map(|_| random.f64() - 0.5).sum();
        let (peak, width) = [(8.0, 3.0), (17.5, 2.5), (11.5, 7.5)][number % 3];
        message(
            "reminders",
            "mail.send",
            format!("reminder-{number}"),
            peak + width * spread,
        )
    });
    let orders = (0..1800).map(|number| {
        let hours = f64::from(number).powf(1.4) / 9000.0;
        message("orders", "order.close", format!("order-{number}"), hours)
    });
    let trials = (0..600).map(|number| {
        let hours = f64::from(48 + number);
        message("trials", "trial.end", format!("trial-{number}"), hours)
    });
    let invoices = (1..4).map(|number| named(&format!("invoice-{number}"), 0).target("invoices"));
    rig.fanout("orders").await;
    rig.schedule(invoices.chain(reminders).chain(orders).chain(trials))
        .await;
    rig.await_pending(7200).await;
    rig.sidecar
        .await_metric("xdelay_dead_letter_queue_messages", 3)
        .await;
}
