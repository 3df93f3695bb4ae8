//! These tests run real client libraries. Each program sends delays of 1500 and 500 ms, and prints
//! a line for each arrival: `due in 500 ms, came after 503 ms with x-delay -500`.

use std::path::Path;

use tokio::process::Command;

use super::test_connection::Case;
use crate::support::*;

/// Debian's packages put the Java client at these paths.
const CLASS_PATH: &str =
    "/usr/share/java/amqp-client.jar:/usr/share/java/slf4j-api.jar:/usr/share/java/slf4j-nop.jar";

#[tokio::test]
async fn pika() {
    run(python(), "examples/python/reminders.py").await;
}

#[tokio::test]
async fn aio_pika() {
    let (case, mut others) = run(python(), "tests/clients/with_aio_pika.py").await;
    others.sort();
    let returns = [
        "returned 0 unbound",
        "returned 1500 bound",
        "returned 500 bound",
    ];
    assert_eq!(others, case.expect(&returns[..1], &returns[..]));
}

#[tokio::test]
async fn aio_pika_with_a_channel_for_each_of_5000_requests() {
    let case = Case::new().await;
    let program = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients/many_channels.py");
    let output = output_of(python().arg(program).args([&case.url, &case.exchange])).await;
    let (arrived, highest_number) = output.trim().split_once(' ').unwrap();
    assert_eq!(arrived, "5000");
    assert!(highest_number.parse::<u16>().unwrap() > 2047, "{output}");
}

#[tokio::test]
async fn taskiq() {
    run(python(), "tests/clients/with_taskiq.py").await;
}

#[tokio::test]
async fn kombu() {
    run(python(), "tests/clients/with_kombu.py").await;
}

#[tokio::test]
async fn php_amqplib() {
    run(Command::new("php"), "examples/php/reminders.php").await;
}

#[tokio::test]
async fn bunny() {
    run(Command::new("ruby"), "tests/clients/with_bunny.rb").await;
}

#[tokio::test]
async fn java() {
    let mut java = Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "-cp", CLASS_PATH]);
    run(java, "examples/java/Reminders.java").await;
}

/// Checks the two arrivals, and returns whatever else the program printed.
async fn run(mut interpreter: Command, program: &str) -> (Case, Vec<String>) {
    let case = Case::new().await;
    interpreter.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(program));
    let output = output_of(interpreter.args([&case.url, &case.exchange])).await;
    let (arrivals, others): (Vec<_>, _) = output
        .lines()
        .map(String::from)
        .partition(|line| line.starts_with("due in"));

    let mut delays = Vec::new();
    for line in arrivals {
        let mut numbers = line.split(' ').filter_map(|word| word.parse::<i64>().ok());
        let (delay_ms, waited_ms) = (numbers.next().unwrap(), numbers.next().unwrap());
        assert!(waited_ms >= delay_ms, "{line}");
        // A taskiq task does not see its message's headers.
        assert!(numbers.all(|header| header == -delay_ms), "{line}");
        delays.push(delay_ms);
    }
    delays.sort();
    assert_eq!(delays, [500, 1500], "{output}");
    (case, others)
}
