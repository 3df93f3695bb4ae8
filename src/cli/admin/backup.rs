//! Implements `xdelay export` and `xdelay import`, which stream a backup from and to a running
//! sidecar.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::OFlags;
use serde_json::json;

use crate::admin::status::Status;
use crate::backup::Imported;
use crate::backup::line::{Line, damage_warning};
use crate::cli::api_client::{ApiClient, ClientArgs};
use crate::cli::terminal::{self, line, messages};
use crate::thread_priority::Priority;

const BUFFER_BYTES: usize = 256 << 10;
/// An export is synced in pieces of this size. A single sync of the whole file would hold up the
/// syncs of the store and the broker on the same disk.
const SYNC_BYTES: usize = 4 << 20;
/// A message's line starts with these bytes. JSON has no line break inside a string, so no body can
/// imitate such a line.
const MESSAGE_START: &[u8] = br#"{"message""#;

#[derive(clap::Args)]
pub struct ExportArgs {
    /// The file to write. It appears only once it is whole [default: standard output]
    file: Option<PathBuf>,

    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Args)]
pub struct ImportArgs {
    /// What `xdelay export` or `xdelay migrate` wrote [default: standard input]
    file: Option<PathBuf>,

    /// Release what is due at once. An old backup may hold messages that were delivered or cancelled since
    #[arg(long)]
    no_pause: bool,

    /// The largest message whose line does not start with its size, as in an export of 0.2.0
    #[arg(
        long,
        env = "XDELAY_MAX_MESSAGE_BYTES",
        value_name = "SIZE",
        default_value = "16MiB"
    )]
    max_message_bytes: bytesize::ByteSize,

    /// Only check the lines
    #[arg(long, env = "XDELAY_DRY_RUN", value_parser = clap::builder::FalseyValueParser::new())]
    dry_run: bool,

    #[command(flatten)]
    client: ClientArgs,
}

pub fn export(args: ExportArgs) -> Result<()> {
    Priority::Bulk.apply_to_this_thread();
    let client = args.client.connect()?;
    let Some(path) = file_unless_dash(args.file) else {
        return download(&client, &mut io::stdout().lock()).map(drop);
    };
    let count =
        save(&client, &path).map_err(|it| anyhow!("{} is not written: {it:#}", path.display()))?;
    match args.client.format.json {
        true => terminal::json(&json!({ "messages": count })),
        false => line(format!(
            "Exported {} to {}.",
            messages(count),
            path.display()
        )),
    }
}

pub fn import(args: ImportArgs) -> Result<()> {
    Priority::Bulk.apply_to_this_thread();
    let (input, length): (Box<dyn Read>, _) = match file_unless_dash(args.file) {
        Some(path) => {
            let file = File::open(&path);
            let file = file.with_context(|| format!("cannot read {}", path.display()))?;
            let metadata = file.metadata()?;
            ensure!(!metadata.is_dir(), "{} is a folder", path.display());
            (Box::new(file), Some(metadata.len()))
        }
        None => (Box::new(io::stdin()), None),
    };
    let client = args.client.connect()?;
    // This request checks the token first, because a refusal in the middle of an upload would show
    // only as a broken connection.
    client.get::<Status>("status", &[])?;
    let query = [
        ("pause", (!args.no_pause).to_string()),
        ("dry_run", args.dry_run.to_string()),
        (
            "max_message_bytes",
            args.max_message_bytes.as_u64().to_string(),
        ),
    ];
    let progress = terminal::progress("{wide_bar} {bytes} read, {eta} left", length);
    let imported: Imported = client.upload("import", &query, &mut progress.wrap_read(input))?;
    drop(progress);
    terminal::warn(&imported.warnings);
    if args.client.format.json {
        return terminal::json(&imported);
    } else if args.dry_run {
        let verdict = match imported.warnings.is_empty() {
            true => "Every line is good",
            false => "Would import, despite the warnings",
        };
        return line(format!("{verdict}: {}.", messages(imported.messages)));
    }
    let (added, skipped) = (messages(imported.added), messages(imported.skipped));
    line(format!(
        "Imported {added}, and skipped {skipped} that the store has."
    ))?;
    if imported.paused {
        line(
            "Releases are paused. Purge what was delivered or cancelled since the export, then run `xdelay resume`.",
        )?;
    }
    Ok(())
}

fn file_unless_dash(file: Option<PathBuf>) -> Option<PathBuf> {
    file.filter(|path| path != Path::new("-"))
}

/// Writes the export to a temporary file and then renames it, so that a failed export leaves the
/// last backup as it was.
fn save(client: &ApiClient, path: &Path) -> Result<u64> {
    // A pipe or a device cannot be replaced.
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return download(client, &mut File::options().write(true).open(path)?);
    }
    let path = path.canonicalize().unwrap_or(path.into());
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    let mut options = File::options();
    let file = options
        .write(true)
        .create_new(true)
        .mode(0o600)
        .custom_flags(OFlags::DSYNC.bits() as i32)
        .open(&partial)?;
    let saved =
        download(client, &mut BufWriter::with_capacity(SYNC_BYTES, file)).and_then(|count| {
            fs::rename(&partial, &path)?;
            Ok(count)
        });
    saved.inspect_err(|_| drop(fs::remove_file(&partial)))
}

/// Copies the export to `out`, and returns the number of messages in it.
fn download(client: &ApiClient, out: &mut impl Write) -> Result<u64> {
    let status: Status = client.get("status", &[])?;
    let progress = terminal::message_progress(status.pending_messages);
    let mut lines = BufReader::with_capacity(BUFFER_BYTES, client.download("export", &[])?);
    let (mut text, mut count) = (Vec::new(), 0);
    loop {
        let start = text.len();
        let read = lines.read_until(b'\n', &mut text);
        let ended = read.or_else(|error| {
            // A pipeline can hide the exit status, so a broken export ends in half a line, which
            // makes an import refuse the file.
            out.write_all(&[&text[..start], MESSAGE_START].concat())?;
            out.flush()?;
            bail!("the export broke off: {error}")
        })? == 0;
        if text[start..].starts_with(MESSAGE_START) {
            count += 1;
        } else if let Ok(Line::Damaged { messages }) = Line::parse(&text[start..]) {
            progress.suspend(|| terminal::warn(damage_warning(messages).as_slice()));
        }
        if ended || text.len() >= BUFFER_BYTES {
            out.write_all(&text)?;
            text.clear();
            progress.set_position(count);
        }
        if ended {
            return Ok(out.flush().map(|()| count)?);
        }
    }
}
