//! `xdelay salvage` writes an export from a data folder that will not open.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::common_flags::DataDirArgs;
use super::terminal::{self, line, messages};
use crate::backup::line::{Line, VERSION, put_message};
use crate::store::local::{self, Salvaged};
use crate::store::{Front, Mark};

#[derive(clap::Args)]
#[command(mut_arg("data_dir", |it| it.help("The folder to read. Nothing in it is changed")))]
pub struct Args {
    /// The export to write, outside the folder. What cannot be read is listed in FILE.damaged
    file: PathBuf,

    #[command(flatten)]
    data_dir: DataDirArgs,
}

#[derive(Default)]
struct Totals {
    messages: u64,
    in_doubt: u64,
    damaged: u64,
    /// The warnings describe damage that cannot be attributed to a single message.
    warnings: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let failed = || format!("cannot salvage {}", args.data_dir.path.display());
    let folder = args.data_dir.path.canonicalize().with_context(failed)?;
    let parent = path::absolute(&args.file)?.parent().map(Path::canonicalize);
    let is_inside = matches!(parent, Some(Ok(parent)) if parent.starts_with(&folder));
    ensure!(!is_inside, "name a file outside the data folder");

    let list = args.file.with_added_extension("damaged");
    let remove = |path: &Path| drop(fs::remove_file(path));
    let export_file = create(&args.file)?;
    let list_file = create(&list).inspect_err(|_| remove(&args.file))?;
    let totals = write_export(&folder, &export_file, &list_file).with_context(failed);
    let totals = totals.inspect_err(|_| [&*args.file, &list].into_iter().for_each(remove))?;

    terminal::warn(&totals.warnings);
    line(format!(
        "Wrote {} to {}, {} of them in doubt.",
        messages(totals.messages),
        args.file.display(),
        totals.in_doubt,
    ))?;
    line(match (totals.damaged, totals.warnings.is_empty()) {
        (0, true) => "No message is missing.".into(),
        (0, false) => format!("{} lists what could not be read.", list.display()),
        (count, _) => format!("Left out {}: see {}.", messages(count), list.display()),
    })?;
    line("Start xdelay on an empty folder, and give the export to `xdelay import`.")
}

fn create(path: &Path) -> Result<File> {
    let mut options = File::options();
    let file = options.write(true).create_new(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot create {}", path.display()))
}

fn write_export(folder: &Path, export_file: &File, list_file: &File) -> Result<Totals> {
    let (mut export, mut list) = (BufWriter::new(export_file), BufWriter::new(list_file));
    let (mut totals, mut text) = (Totals::default(), Vec::new());
    Line::Version(VERSION).put(&mut text);
    local::salvage(folder, |salvaged| {
        match salvaged {
            Salvaged::Setting(setting) => {
                if let Some(Mark { routing_type }) = setting.decode() {
                    Line::mark(&setting.target, &routing_type).put(&mut text);
                } else if setting.decode::<Front>().is_some() {
                    Line::front(&setting.target).put(&mut text);
                } else if let Some(default) = setting.decode() {
                    Line::default_delay(&setting.target, default).put(&mut text);
                } else if let Some(stored) = setting.decode()
                    && let Some(line) = Line::policy(setting.target.exchange.to_string(), &stored)
                {
                    line.put(&mut text);
                }
            }
            Salvaged::Message(message) => {
                totals.messages += 1;
                totals.in_doubt += u64::from(message.stored.in_doubt);
                put_message(&message, &mut text);
            }
            Salvaged::Loss(loss) => {
                totals.damaged += loss.messages;
                let is_general = loss.receipt.is_none() && loss.due.is_none();
                if is_general && !totals.warnings.iter().any(|it| it == loss.cause) {
                    totals.warnings.push(loss.cause.into());
                }
                loss.write_line(&mut list)?;
            }
        }
        export.write_all(&text).map(|()| text.clear())
    })?;
    Line::put_damaged(totals.damaged, &mut text);
    export.write_all(&text)?;
    for out in [export, list] {
        out.into_inner().map_err(|it| it.into_error())?.sync_all()?;
    }
    Ok(totals)
}
