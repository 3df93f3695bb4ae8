//! These tests cover the help text, the version and the shell completions.

use itertools::Itertools;
use tokio::process::Command;

use crate::support::*;

async fn commands() -> Vec<String> {
    let help = output_of(xdelay().arg("--help")).await;
    let list = help.split("Commands:\n").nth(1).unwrap().lines();
    let rows = list.take_while(|line| !line.is_empty());
    let names = rows.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    names
        .filter(|name| !["", "help"].contains(name))
        .map_into()
        .collect()
}

#[tokio::test]
async fn every_command_has_examples_whose_flags_exist() {
    let commands = commands().await;
    assert!(commands.contains(&"doctor".into()));
    for command in commands {
        let help = output_of(xdelay().args([&command, "--help"])).await;
        if help.contains("Commands:") {
            continue;
        }
        let (flags, examples) = help.split_once("\nExample").expect(&command);
        let own = format!("xdelay {command} ");
        let own = examples.lines().filter_map(|line| line.split(&own).nth(1));
        let words = own.flat_map(|line| line.split('|').next().unwrap().split([' ', ';']));
        for flag in words.filter(|word| word.starts_with("--")) {
            assert!(flags.contains(flag), "{command} has no {flag}");
        }
    }
}

#[tokio::test]
async fn the_version_is_the_packages() {
    let version = output_of(xdelay().arg("--version")).await;
    assert_eq!(
        version.trim(),
        concat!("xdelay ", env!("CARGO_PKG_VERSION"))
    );
}

#[tokio::test]
async fn bash_completes_a_flag() {
    let dir = scratch_dir();
    let script = output_of(xdelay().args(["completions", "Bash"])).await;
    std::fs::write(dir.path().join("script"), script).unwrap();
    let press_tab = r#"source ./script; COMP_WORDS=(xdelay run --data) COMP_CWORD=2
        _xdelay xdelay --data run; echo "${COMPREPLY[@]}""#;
    let mut bash = Command::new("bash");
    let offered = output_of(bash.current_dir(dir.path()).args(["-c", press_tab])).await;
    assert_eq!(offered, "--data-dir\n");
}
