//! The flags that choose messages.

use anyhow::ensure;

use crate::admin::filter::{DEFAULT_EXCHANGE, Filter, parse_time};
use crate::cli::name;
use crate::message::Receipt;
use crate::store::Selection;

// The variables have a prefix of their own, or the sidecar's XDELAY_VHOST would hide messages.
#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterArgs {
    /// Only the message with this receipt
    #[arg(value_name = "RECEIPT")]
    receipt: Option<Receipt>,

    /// Only in this vhost
    #[arg(long, env = "XDELAY_FILTER_VHOST", value_name = "NAME", value_parser = name)]
    vhost: Option<String>,

    /// Only for this exchange. The default exchange is amq.default
    #[arg(long, env = "XDELAY_FILTER_EXCHANGE", value_name = "NAME", value_parser = name)]
    exchange: Option<String>,

    /// Only with this routing key
    #[arg(long, env = "XDELAY_FILTER_ROUTING_KEY", value_name = "KEY", value_parser = name)]
    routing_key: Option<String>,

    /// Only with this x-delay-id
    #[arg(long, env = "XDELAY_FILTER_ID", value_parser = id)]
    id: Option<String>,

    /// Only due at or after this: RFC 3339, a Unix time, now, or a duration from now such as 2h
    #[arg(long, env = "XDELAY_FILTER_DUE_AFTER", value_name = "TIME", value_parser = parse_time, allow_hyphen_values = true)]
    due_after: Option<u64>,

    /// Only due before this
    #[arg(long, env = "XDELAY_FILTER_DUE_BEFORE", value_name = "TIME", value_parser = parse_time, allow_hyphen_values = true)]
    due_before: Option<u64>,
}

impl From<FilterArgs> for Filter {
    fn from(args: FilterArgs) -> Self {
        Self {
            selection: Selection {
                vhost: args.vhost,
                exchange: args.exchange,
            },
            routing_key: args.routing_key,
            id: args.id,
            receipt: args.receipt,
            due_after: args.due_after,
            due_before: args.due_before,
        }
    }
}

/// For a command that changes messages. An empty value most often is a shell variable that is not set.
pub fn refuse_blanks(filter: &Filter) -> anyhow::Result<()> {
    let exchange = filter.selection.exchange.as_deref();
    ensure!(
        exchange != Some(""),
        "--exchange is empty: for the default exchange, write {DEFAULT_EXCHANGE}"
    );
    ensure!(
        filter.routing_key.as_deref() != Some("") || exchange.is_some(),
        "--routing-key is empty: if you mean the empty key, give --exchange too"
    );
    Ok(())
}

fn id(text: &str) -> Result<String, &'static str> {
    name(text).and_then(|id| (!id.is_empty()).then_some(id).ok_or("an id is never empty"))
}
