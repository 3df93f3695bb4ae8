//! These tests build the shim, and enable and disable it on a running broker.

use std::fs;

use super::*;

#[tokio::test]
async fn a_shim_built_through_rabbitmqctl_is_enabled_and_disabled_under_open_connections() {
    let folder = scratch_dir();
    let broker = Broker::private().plugin_from(folder.path(), "rabbitmq_management");
    let broker = broker.start().await;
    let ShimRig {
        client, sidecar, ..
    } = ShimRig::on(&broker, |setup| setup).await;

    // The command finds no `erl`, and `rabbitmqctl` gets the node's own environment.
    let ctl = broker.command("rabbitmqctl");
    let variables = ctl
        .get_envs()
        .map(|(name, value)| format!("{}={}", name.display(), value.unwrap().display()));
    let words = Vec::from_iter(variables.chain([ctl.get_program().display().to_string()]));
    let words = shlex::try_join(words.iter().map(String::as_str)).unwrap();
    let mut build = xdelay();
    build.env("PATH", "/nowhere");
    build.env("XDELAY_RABBITMQCTL", format!("/usr/bin/env {words}"));
    build.args(["shim", "build", "--output"]).arg(folder.path());
    let file = output_of(&mut build).await;
    assert!(fs::read(file.trim()).unwrap().starts_with(b"PK"), "{file}");

    let plugins = async |action| {
        let mut command = tokio::process::Command::from(broker.command("rabbitmq-plugins"));
        output_of(command.args([action, "xdelay_shim"])).await;
    };
    plugins("enable").await;
    let mut inbox = orders(&client).await;
    client.send(order().delay(300).body("first")).await;
    inbox.next().await.assert_not_early();
    assert!(sidecar.logs().contains("the broker has the shim"));

    plugins("disable").await;
    let mut plain = client.inbox("plain").await;
    client.send(Message::to("plain").delay(100)).await;
    plain.next().await.assert_not_early();

    plugins("enable").await;
    client.send(order().delay(300).body("second")).await;
    let arrival = inbox.next().await;
    assert_eq!(arrival.text(), "second");
    arrival.assert_not_early();
}

#[tokio::test]
async fn a_build_with_no_erlang_says_what_it_needs() {
    let mut build = xdelay();
    build.env("PATH", "/nowhere").args(["shim", "build"]);
    let output = CommandOutput::of(build, "").await;
    assert!(!output.succeeded);
    assert!(
        output.stderr.contains("no erl on the PATH"),
        "{}",
        output.stderr
    );
    assert!(output.stderr.contains("--rabbitmqctl"), "{}", output.stderr);
}
