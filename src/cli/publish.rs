//! `xdelay publish` sends one message to the intake, so that a user can try xdelay from a shell.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, ensure};
use lapin::BasicProperties;
use lapin::options::BasicPublishOptions;
use lapin::types::{AMQPValue, FieldTable};

use super::broker_flags::BrokerArgs;
use super::common_flags::{FormatArgs, parse_name};
use crate::accept::check_target;
use crate::amqp::Table;
use crate::broker::connect_lapin;
use crate::message::{headers, time};
use crate::{clock, names};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  xdelay publish --routing-key orders --delay 30m --id order-42 'close order 42'"
)]
pub struct Args {
    /// The message [default: standard input]
    body: Option<OsString>,

    /// The target exchange [default: the default exchange, where the key is a queue's name]
    #[arg(long, env = "XDELAY_EXCHANGE", value_name = "NAME", value_parser = parse_name)]
    exchange: Option<String>,

    /// The routing key
    #[arg(long, env = "XDELAY_ROUTING_KEY", value_name = "KEY", visible_alias = "queue", value_parser = parse_name, required_unless_present = "exchange")]
    routing_key: Option<String>,

    /// How long to hold it: milliseconds, or such as 30m, 1h 30m or 2d
    #[arg(long, env = "XDELAY_DELAY", value_name = "DURATION", value_parser = time::parse_duration_flag, required_unless_present = "until", conflicts_with = "until")]
    delay: Option<u64>,

    /// When to release it: RFC 3339 with an offset, or a Unix time
    #[arg(long, env = "XDELAY_UNTIL", value_name = "TIME", value_parser = parse_instant)]
    until: Option<u64>,

    /// A name to cancel or replace it by
    #[arg(long, env = "XDELAY_ID", value_parser = parse_name)]
    id: Option<String>,

    /// The vhost [default: the URL's]
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    vhost: Option<String>,

    #[command(flatten)]
    format: FormatArgs,

    #[command(flatten)]
    broker: BrokerArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let endpoint = args.broker.endpoint()?;
    endpoint
        .warnings()
        .for_each(|text| eprintln!("warning: {text}"));
    let key = args.routing_key.unwrap_or_default();
    let exchange = args.exchange.as_deref();
    check_target(
        exchange.unwrap_or_default(),
        key.as_bytes(),
        &Table::default(),
    )?;
    let mut body = Vec::new();
    match args.body {
        Some(given) => body = given.into_vec(),
        None => drop(io::stdin().read_to_end(&mut body)?),
    }
    let text = |text: String| AMQPValue::LongString(text.into());
    let mut fields = FieldTable::default();
    for (name, value) in [
        (headers::DELAY, args.delay.map(|it| (it as i64).into())),
        (headers::UNTIL, args.until.map(clock::format).map(text)),
        (headers::EXCHANGE, args.exchange.map(text)),
        (headers::ID, args.id.map(text)),
    ] {
        if let Some(value) = value {
            fields.insert(name.into(), value);
        }
    }
    let properties = BasicProperties::default().with_headers(fields);
    let properties = properties.with_delivery_mode(2);

    let vhost = args.vhost.as_deref().unwrap_or(endpoint.vhost());
    let connection = connect_lapin(&endpoint, vhost).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    let due_ms = args
        .until
        .unwrap_or(clock::now_ms().saturating_add(args.delay.unwrap_or(0)));
    let options = BasicPublishOptions {
        mandatory: true,
        immediate: false,
    };
    let confirm = async {
        let (intake, key) = (names::INTAKE.into(), key.as_str().into());
        let publish = channel.basic_publish(intake, key, options, &body, properties);
        let confirm = publish.await?.await?;
        let is_routed = confirm.is_ack() && confirm.take_message().is_none();
        ensure!(is_routed, "no queue took it");
        Ok(())
    };
    let advice = || {
        format!(
            "the intake did not take the message; has `xdelay run` been started for the vhost {vhost:?}, without --no-intake?"
        )
    };
    confirm.await.with_context(advice)?;
    connection.close(200, "".into()).await?;

    let due = clock::format(due_ms);
    match args.format.json {
        true => println!("{}", serde_json::json!({ "due": due })),
        false => println!("published, due at {due}"),
    }
    Ok(())
}

pub fn parse_instant(text: &str) -> Result<u64, String> {
    let time = time::parse_instant(text).map(|time| time.try_into().unwrap_or(0));
    time.ok_or_else(|| format!("give {}", time::INSTANT_FORMS))
}
