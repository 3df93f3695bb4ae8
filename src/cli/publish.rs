//! `xdelay publish` sends one message to the intake, so that a user can try xdelay from a shell.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, bail, ensure};
use lapin::BasicProperties;
use lapin::options::BasicPublishOptions;
use lapin::types::{AMQPValue, FieldTable};

use super::broker_flags::BrokerArgs;
use super::common_flags::{FormatArgs, parse_name};
use crate::accept::check_target;
use crate::amqp::Table;
use crate::broker::connect_lapin;
use crate::message::{Action, DelayLimits, RequestHeaders, headers, time};
use crate::{clock, names};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  xdelay publish --routing-key orders --delay 30m --id order-42 'close order 42'\n  xdelay publish --routing-key reports --id daily --repeat '0 9 * * MON-FRI' --timezone Europe/Berlin go"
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
    #[arg(long, env = "XDELAY_DELAY", value_name = "DURATION", value_parser = time::parse_duration_flag, required_unless_present_any = ["until", "repeat"], conflicts_with = "until")]
    delay: Option<u64>,

    /// When to release it: RFC 3339 with an offset, or a Unix time
    #[arg(long, env = "XDELAY_UNTIL", value_name = "TIME", value_parser = parse_instant)]
    until: Option<u64>,

    /// A name to cancel or replace it by
    #[arg(long, env = "XDELAY_ID", value_parser = parse_name)]
    id: Option<String>,

    /// Whether a pending message with that id stays: keep or replace [default: replace]
    #[arg(long, value_name = "WHAT", requires = "id")]
    if_exists: Option<String>,

    /// A name that it shares with other messages, such as a customer's
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    group: Option<String>,

    /// Make it due at a random point up to this long after its time
    #[arg(long, value_name = "DURATION")]
    spread: Option<String>,

    /// Dead-letter it if it cannot go out within this long of its due time
    #[arg(long, value_name = "DURATION")]
    max_lateness: Option<String>,

    /// Repeat it by a cron rule, @daily and the like, or such as 'every 10m'
    #[arg(long, value_name = "RULE", requires = "id")]
    repeat: Option<String>,

    /// The time zone of the rule, such as Europe/Berlin [default: UTC]
    #[arg(long, value_name = "NAME", requires = "repeat")]
    timezone: Option<String>,

    /// End the schedule after this many runs
    #[arg(long, value_name = "COUNT", requires = "repeat")]
    repeat_times: Option<String>,

    /// End the schedule at this time
    #[arg(long, value_name = "TIME", requires = "repeat")]
    repeat_until: Option<String>,

    /// Which runs to release after an outage or a pause: once, all or skip [default: once]
    #[arg(long, value_name = "WHICH", requires = "repeat")]
    missed: Option<String>,

    /// A header, whose value is sent as text. Repeatable
    #[arg(long, short = 'H', value_name = "NAME=VALUE", value_parser = parse_header)]
    header: Vec<(String, String)>,

    /// The content type, such as application/json
    #[arg(long, value_name = "TYPE", value_parser = parse_name)]
    content_type: Option<String>,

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
    let exchange = exchange.unwrap_or_default().to_owned();
    let mut texts = args.header;
    for (name, text) in [
        (headers::UNTIL, args.until.map(clock::format)),
        (headers::EXCHANGE, args.exchange),
        (headers::ID, args.id),
        (headers::IF_EXISTS, args.if_exists),
        (headers::GROUP, args.group),
        (headers::SPREAD, args.spread),
        (headers::MAX_LATENESS, args.max_lateness),
        (headers::REPEAT, args.repeat),
        (headers::TIMEZONE, args.timezone),
        (headers::REPEAT_TIMES, args.repeat_times),
        (headers::REPEAT_UNTIL, args.repeat_until),
        (headers::MISSED, args.missed),
    ] {
        texts.extend(text.map(|text| (name.into(), text)));
    }
    let delay_ms = args.delay.map(|it| it as i64);
    let (due_ms, is_schedule) = check(&exchange, &key, &texts, delay_ms)?;

    let mut body = Vec::new();
    match args.body {
        Some(given) => body = given.into_vec(),
        None => drop(io::stdin().read_to_end(&mut body)?),
    }
    let mut fields = FieldTable::default();
    for (name, text) in texts {
        fields.insert(name.as_str().into(), AMQPValue::LongString(text.into()));
    }
    if let Some(delay_ms) = delay_ms {
        fields.insert(headers::DELAY.into(), delay_ms.into());
    }
    let mut properties = BasicProperties::default()
        .with_headers(fields)
        .with_delivery_mode(2);
    if let Some(content_type) = args.content_type {
        properties = properties.with_content_type(content_type.as_str().into());
    }

    let vhost = args.vhost.as_deref().unwrap_or(endpoint.vhost());
    let connection = connect_lapin(&endpoint, vhost).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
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
        false if is_schedule => {
            println!("published; if the schedule is new, its first run is at {due}")
        }
        false => println!("published, due at {due}"),
    }
    Ok(())
}

/// Makes the sidecar's checks, since the intake could only dead-letter a bad message. Returns the due
/// time before any spread, and true for a schedule.
fn check(
    exchange: &str,
    key: &str,
    texts: &[(String, String)],
    delay_ms: Option<i64>,
) -> anyhow::Result<(u64, bool)> {
    let mut table = Table::from_iter(texts.iter().map(|(name, it)| (&**name, it.as_str().into())));
    table
        .0
        .extend(delay_ms.map(|it| (headers::DELAY.as_bytes(), it.into())));
    check_target(exchange, key.as_bytes(), &table)?;
    let (now_ms, limits) = (clock::now_ms(), DelayLimits::up_to(u64::MAX));
    RequestHeaders(&table).action(now_ms, limits)?;
    table.remove(headers::SPREAD);
    match RequestHeaders(&table).action(now_ms, limits)? {
        Action::Schedule(it) => Ok((it.due_ms, it.repeat.is_some())),
        Action::Cancel(_) => bail!("to cancel a message, run `xdelay cancel --id ID`"),
    }
}

fn parse_header(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once(['=', ':']).ok_or("give NAME=VALUE")?;
    match parse_name(name).map_err(|it| it.to_string())? {
        name if name.is_empty() => Err("give a name before the =".into()),
        name => Ok((name, value.trim().into())),
    }
}

pub fn parse_instant(text: &str) -> Result<u64, String> {
    let time = time::parse_instant(text).map(|time| time.try_into().unwrap_or(0));
    time.ok_or_else(|| format!("give {}", time::INSTANT_FORMS))
}
