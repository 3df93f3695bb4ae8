//! `xdelay publish` sends one message to the intake, so that a user can try xdelay from a shell.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, bail};

use super::broker_flags::BrokerArgs;
use super::common_flags::{FormatArgs, parse_name};
use crate::accept::check_target;
use crate::amqp::methods;
use crate::amqp::{Properties, Property, Publish, Table, Value};
use crate::broker::{ChannelEvent, Connection};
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
    let until = args.until.map(clock::format);
    let fields = [
        (headers::DELAY, args.delay.map(|it| Value::from(it as i64))),
        (headers::UNTIL, until.as_deref().map(Value::from)),
        (headers::EXCHANGE, exchange.map(Value::from)),
        (headers::ID, args.id.as_deref().map(Value::from)),
    ];
    let mut properties = Properties::default();
    properties.headers = fields
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
        .collect();
    properties.set(Property::DeliveryMode, &[2]);

    let vhost = args.vhost.as_deref().unwrap_or(endpoint.vhost());
    let connection = Connection::open(&endpoint, vhost, "publish").await?;
    let mut channel = connection.channel().await?;
    channel.call(methods::select_confirms()).await?;
    let due_ms = args
        .until
        .unwrap_or(clock::now_ms().saturating_add(args.delay.unwrap_or(0)));
    let publish = Publish {
        exchange: names::INTAKE.as_bytes(),
        routing_key: key.as_bytes(),
        mandatory: true,
        immediate: false,
    };
    channel.publish(publish, &properties.encode(), &body);
    channel.flush();
    let confirm = async {
        // The return of an unroutable message comes ahead of its ack.
        match channel.next().await? {
            ChannelEvent::Ack(_) => Ok(()),
            _ => bail!("no queue took it"),
        }
    };
    let advice = || {
        format!(
            "the intake did not take the message; has `xdelay run` been started for the vhost {vhost:?}, without --no-intake?"
        )
    };
    confirm.await.with_context(advice)?;
    connection.close().await;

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
