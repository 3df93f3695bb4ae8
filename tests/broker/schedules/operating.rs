//! These tests look at schedules, back them up and change them, as an operator does.

use super::*;

async fn publish_weekdays(rig: &Rig) {
    let url = rig.vhost.url();
    rig.sidecar
        .ask(&[
            "publish",
            "--amqp-url",
            &url,
            "--queue=q",
            "--id=report",
            "--group=sales",
            "--repeat= 0 9  * * mon-fri",
            "--timezone=europe/berlin",
            "--repeat-times=9",
            "--until=2030-03-28T12:00:00Z",
            "-H",
            "tenant=7",
            "--content-type=text/csv",
            "go",
        ])
        .await;
    rig.await_pending(1).await;
}

#[tokio::test]
async fn commands_the_page_and_an_export_show_the_rule_and_the_next_runs_in_its_zone() {
    let rig = Rig::new().await;
    publish_weekdays(&rig).await;
    let shown = rig.sidecar.ask_json(&["show", "--id=report"]).await;
    let next_runs = ["2030-03-29T09:00:00+01:00", "2030-04-01T09:00:00+02:00"];
    assert_eq!(shown["next_runs"].as_array().unwrap()[..2], next_runs);
    assert_eq!(
        (&shown["repeat"], &shown["group"]),
        (&json!("0 9 * * MON-FRI"), &json!("sales"))
    );
    assert_eq!(shown["headers"]["tenant"], "7");
    assert_eq!(shown["properties"]["content_type"], "text/csv");

    let bearer = format!("Bearer {}", rig.sidecar.token());
    let url = rig
        .sidecar
        .url(&format!("/messages/{}", shown["receipt"].as_str().unwrap()));
    for text in [
        rig.sidecar.ask(&["show", "--id=report"]).await,
        rig.sidecar.ask(&["list"]).await,
        request("GET", &url, Some(&bearer), None)
            .await
            .unwrap()
            .body,
    ] {
        assert!(
            text.contains("MON-FRI, Europe/Berlin") && text.contains(next_runs[1]),
            "{text}"
        );
    }

    let export = rig.sidecar.ask(&["export"]).await;
    rig.sidecar.ask(&["purge", "--all"]).await;
    rig.await_pending(0).await;
    let imported = rig
        .sidecar
        .attempt(&["import", "--no-pause"], &export)
        .await;
    assert!(imported.succeeded, "{imported:?}");
    assert_eq!(rig.sidecar.ask_json(&["show", "--id=report"]).await, shown);
}

#[tokio::test]
async fn releasing_a_run_early_or_purging_by_time_leaves_the_later_runs_as_they_were() {
    let mut rig = Rig::new().await;
    publish_weekdays(&rig).await;
    let before = rig.sidecar.pending("").await.remove(0);
    rig.sidecar
        .ask(&["purge", "--due-before=2031-01-01T00:00:00Z"])
        .await;
    rig.sidecar.ask(&["release", "--id=report"]).await;
    let run = rig.inbox.next().await;
    assert_eq!(
        (run.header_text(RUN), run.header_text("x-delayed-group")),
        ("1", "sales")
    );
    let has_gone_on = async || rig.sidecar.pending("").await[0]["run"] == 2;
    eventually("the next run", has_gone_on).await;
    let after = rig.sidecar.pending("").await.remove(0);
    assert_eq!(after["next_runs"][0], before["next_runs"][1]);

    let call = format!("messages/{}", after["receipt"].as_str().unwrap());
    assert_eq!(rig.sidecar.api("DELETE", &call, None).await.status, 200);
    rig.await_pending(0).await;
}

#[tokio::test]
async fn releasing_more_schedules_than_one_step_takes_releases_one_run_of_each() {
    let mut rig = Rig::new().await;
    let daily = |id| json!({"routing_key": "q", "body": "", "id": id, "repeat": "every 1d"});
    let all = Some((0..3500).map(daily).collect());
    assert_eq!(rig.sidecar.api("POST", "messages", all).await.status, 201);
    rig.sidecar.ask(&["release", "--all"]).await;
    assert!(
        rig.inbox
            .take(3500)
            .await
            .iter()
            .all(|it| it.header_text(RUN) == "1")
    );
    rig.assert_idle().await;
}
