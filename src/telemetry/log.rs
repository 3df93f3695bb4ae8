//! Writes the log to standard error, and limits how often each warning or error may repeat. The
//! next line from a limited call site says how many of its lines were left out.

use std::cell::Cell;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use prometheus::IntCounter;
use tracing::callsite::Identifier;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{filter::LevelFilter, fmt};

/// Each call site of a warning or an error may write this many lines in each period.
const LINES_MAX: u32 = 5;
const PERIOD: Duration = Duration::from_secs(60);

pub static SUPPRESSED: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Warnings and errors that were left out of the log, because they repeated.";
    IntCounter::new("log_suppressed_total", help).expect("a valid name")
});

thread_local! {
    /// This count of suppressed lines goes onto the line that this thread writes next. It travels
    /// here because a layer cannot add a field to an event.
    static TO_REPORT: Cell<u64> = const { Cell::new(0) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub fn init(format: Format, level: LevelFilter) {
    subscriber(format, level, PERIOD, io::stderr).init();
}

fn subscriber<W: Write>(
    format: Format,
    level: LevelFilter,
    period: Duration,
    out: impl Fn() -> W + Send + Sync + 'static,
) -> impl Subscriber + Send + Sync {
    let writer = move || CountAppender(format, out());
    let lines = fmt::layer().with_writer(writer).with_target(false);
    let lines = match format {
        Format::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    let layers = tracing_subscriber::registry().with(lines).with(level);
    let call_sites = Mutex::default();
    layers.with(Throttle { period, call_sites })
}

struct Throttle {
    period: Duration,
    call_sites: Mutex<HashMap<Identifier, CallSite>>,
}

struct CallSite {
    since: Instant,
    lines: u32,
    suppressed: u64,
}

impl<S: Subscriber> Layer<S> for Throttle {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        if *event.metadata().level() > Level::WARN {
            return true;
        }
        let now = Instant::now();
        let mut call_sites = self.call_sites.lock();
        let call_site = call_sites.entry(event.metadata().callsite());
        let call_site = call_site.or_insert(CallSite {
            since: now,
            lines: 0,
            suppressed: 0,
        });
        if now - call_site.since >= self.period {
            (call_site.since, call_site.lines) = (now, 0);
        }
        if call_site.lines == LINES_MAX {
            call_site.suppressed += 1;
            SUPPRESSED.inc();
            return false;
        }
        call_site.lines += 1;
        TO_REPORT.set(std::mem::take(&mut call_site.suppressed));
        true
    }
}

/// This writer adds the field `suppressed` to a log line. Each line arrives in a single write.
struct CountAppender<W>(Format, W);

impl<W: Write> Write for CountAppender<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let (end, field) = match (TO_REPORT.take(), self.0) {
            (0, _) => ("", String::new()),
            (count, Format::Text) => ("\n", format!(" suppressed={count}")),
            (count, Format::Json) => ("}\n", format!(",\"suppressed\":{count}")),
        };
        let start = line.strip_suffix(end.as_bytes()).unwrap_or(line);
        self.1
            .write_all(&[start, field.as_bytes(), end.as_bytes()].concat())?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_that_follow_account_for_every_warning() {
        for (format, field) in [
            (Format::Text, " suppressed="),
            (Format::Json, "\"suppressed\":"),
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let (out, period) = (
                file.as_file().try_clone().unwrap(),
                Duration::from_millis(20),
            );
            let out = move || out.try_clone().unwrap();
            let _guard = subscriber(format, LevelFilter::INFO, period, out).set_default();
            for number in 1..=1000 {
                if number == 1000 {
                    std::thread::sleep(period);
                }
                tracing::warn!(number, "again");
            }
            let log = std::fs::read_to_string(file.path()).unwrap();
            let count = |line: &str| {
                assert!(format == Format::Text || line.parse::<serde_json::Value>().is_ok());
                let suppressed = line.split_once(field).map_or("0", |(_, rest)| rest);
                1 + suppressed.trim_end_matches('}').parse::<u64>().unwrap()
            };
            assert!(log.contains(field));
            assert_eq!(log.lines().map(count).sum::<u64>(), 1000);
        }
    }
}
