//! Adds the examples at the end of `--help` to the commands that do not declare their own.

use clap::Command;

pub const OVERVIEW: &str = "\
Examples:
  xdelay run
  xdelay publish --routing-key orders --delay 30m 'close order 42'
  xdelay status
  xdelay doctor

`xdelay help COMMAND` has more. A flag that names a variable can also be set by that.";

pub fn add_examples(command: Command) -> Command {
    let examples: &[&str] = match command.get_name() {
        "run" => &[
            "xdelay run --amqp-url amqp://xdelay:secret@rabbit:5672/%2f",
            "xdelay run --gateway-listen 127.0.0.1:5680   # for programs written for the plugin",
            "xdelay run --amqp-url-file /etc/xdelay/url --data-dir /var/lib/xdelay --log-format json",
        ],
        "status" => &["xdelay status", "xdelay status --json"],
        "list" => &[
            "xdelay list --exchange orders --limit 10",
            "xdelay list --due-before 2030-01-01T00:00:00Z --json",
        ],
        "cancel" => &[
            "xdelay cancel --id order-42",
            "xdelay cancel --exchange orders --dry-run",
        ],
        "release" => &[
            "xdelay release --id order-42",
            "xdelay release --exchange orders --dry-run",
        ],
        "purge" => &[
            "xdelay purge --exchange orders --dry-run",
            "xdelay purge --all",
        ],
        "pause" => &["xdelay pause", "xdelay pause --exchange orders"],
        "resume" => &["xdelay resume", "xdelay resume --exchange orders"],
        "policy" => &[
            "xdelay policy set mail --queue 'mail.*' --retry-backoff 5s,1m,1h --retry-jitter 0.2",
            "xdelay policy list",
            "xdelay policy delete mail",
        ],
        "dead" => &[
            "xdelay dead list --exchange orders",
            "xdelay dead replay --reason no-exchange",
        ],
        "export" => &[
            "xdelay export backup.jsonl",
            "xdelay export | gzip > backup.jsonl.gz",
        ],
        "import" => &[
            "xdelay import --dry-run backup.jsonl",
            "xdelay import backup.jsonl",
        ],
        "salvage" => &["xdelay salvage --data-dir /var/lib/xdelay salvaged.jsonl"],
        "shim" => &["xdelay shim build --output /usr/lib/rabbitmq/plugins"],
        "migrate" => &[
            "xdelay migrate shim --dry-run",
            "xdelay migrate shim",
            "xdelay migrate shim --undo",
            "xdelay migrate report definitions.json",
            "xdelay migrate check",
        ],
        _ => return command,
    };
    command.after_help(format!("Examples:\n  {}", examples.join("\n  ")))
}
