//! Declares the flags that select messages, and the flags that guard against changing too many.

use anyhow::ensure;
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};

use crate::cli::terminal;

use crate::admin::filter::{DEFAULT_EXCHANGE, Filter, parse_time};
use crate::cli::common_flags::parse_name;
use crate::message::Receipt;
use crate::store::TargetFilter;

// These environment variables have a prefix of their own. Otherwise the sidecar's XDELAY_VHOST
// would act as a filter and hide messages.
#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterArgs {
    /// Only the message with this receipt
    #[arg(value_name = "RECEIPT")]
    receipt: Option<Receipt>,

    /// Only in this vhost
    #[arg(long, env = "XDELAY_FILTER_VHOST", value_name = "NAME", value_parser = parse_name)]
    vhost: Option<String>,

    /// Only for this exchange. The default exchange is amq.default
    #[arg(long, env = "XDELAY_FILTER_EXCHANGE", value_name = "NAME", value_parser = parse_name)]
    exchange: Option<String>,

    /// Only with this routing key
    #[arg(long, env = "XDELAY_FILTER_ROUTING_KEY", value_name = "KEY", value_parser = parse_name)]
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

// `--all` and `--yes` have no environment variable, because a variable left in a shell would widen
// or confirm a change unnoticed.
#[derive(clap::Args)]
pub struct ScopeArgs {
    #[command(flatten)]
    typed: HasCommandLineFilter,

    /// Every message when there is no filter, and every match of an --id that several have
    #[arg(long)]
    all: bool,

    /// Do not ask before changing many messages. It asks only on a terminal
    #[arg(long, short)]
    yes: bool,

    /// Only count what would change
    #[arg(long, env = "XDELAY_DRY_RUN", value_parser = clap::builder::FalseyValueParser::new())]
    pub dry_run: bool,
}

/// This value is true if a filter was given on the command line, and not just in the environment.
/// Clap takes each flag out of the matches as it parses it, so this field must be parsed before the
/// filters.
struct HasCommandLineFilter(bool);

impl ScopeArgs {
    /// Refuses a change that has no filter, or whose filter is empty by mistake. `every` describes,
    /// for the error message, what `--all` would do.
    pub fn check(&self, filter: &Filter, every: &str) -> anyhow::Result<()> {
        ensure!(
            self.all || self.typed.0 || filter.names_messages(),
            "give a receipt or a filter such as --id, or --all to {every}; an XDELAY_FILTER_ variable only narrows that"
        );
        refuse_blanks(filter)
    }

    /// Returns true if the command should count the matching messages and ask the user before it
    /// changes them.
    pub fn needs_confirmation(&self, filter: &Filter) -> bool {
        filter.is_bulk(self.all) && !self.yes && !self.dry_run && terminal::is_interactive()
    }

    pub fn parameters(&self, dry_run: bool) -> [(&'static str, String); 2] {
        [
            ("all", self.all.to_string()),
            ("dry_run", dry_run.to_string()),
        ]
    }
}

impl clap::FromArgMatches for HasCommandLineFilter {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let filters = [
            "vhost",
            "exchange",
            "routing_key",
            "due_after",
            "due_before",
            "reason",
        ];
        let mut given = matches.ids().map(clap::Id::as_str);
        Ok(Self(given.any(|id| {
            filters.contains(&id) && matches.value_source(id) == Some(ValueSource::CommandLine)
        })))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|typed| *self = typed)
    }
}

impl clap::Args for HasCommandLineFilter {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl From<FilterArgs> for Filter {
    fn from(args: FilterArgs) -> Self {
        Self {
            selection: TargetFilter {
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

/// Refuses an empty filter, which most often comes from a shell variable that is not set.
fn refuse_blanks(filter: &Filter) -> anyhow::Result<()> {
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
    parse_name(text).and_then(|id| (!id.is_empty()).then_some(id).ok_or("an id is never empty"))
}
