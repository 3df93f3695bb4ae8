//! Prints lines, tables, questions and progress bars. Text from publishers is escaped, so that it
//! never reaches the terminal as a control sequence.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

/// Escapes control characters, including line breaks, and the characters that change the direction
/// of text.
pub fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        let changes_direction = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match letter.is_control() || changes_direction {
            true => escaped.extend(letter.escape_default()),
            false => escaped.push(letter),
        }
    }
    escaped
}

pub fn line(text: impl AsRef<str>) -> Result<()> {
    write(escape_controls(text.as_ref()) + "\n")
}

/// Writes text that is known to be safe to standard output, without escaping it.
pub fn write(text: impl Display) -> Result<()> {
    Ok(write!(io::stdout(), "{text}")?)
}

/// Writes a command's result to standard output, as JSON or as text.
pub fn report(as_json: bool, result: &(impl Display + Serialize)) -> Result<()> {
    if as_json { json(result) } else { write(result) }
}

/// Treats it as a success when the reader of standard output has left, as `head` does.
pub fn ignore_broken_pipe(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::BrokenPipe) => Ok(()),
        _ => Err(error),
    })
}

pub fn warn(warnings: &[String]) {
    for warning in warnings {
        eprintln!("warning: {}", escape_controls(warning));
    }
}

/// Returns true if a person is at a terminal to see a question and to answer it.
pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Asks the user a question, and fails unless the answer is yes.
pub fn confirm(question: &str) -> Result<()> {
    write!(io::stderr(), "{} [y/N] ", escape_controls(question))?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    let is_yes = matches!(&*answer.trim().to_ascii_lowercase(), "y" | "yes");
    ensure!(is_yes, "nothing was changed");
    Ok(())
}

pub fn json(value: &impl Serialize) -> Result<()> {
    write(serde_json::to_string(value)? + "\n")
}

pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    write(format_table(rows))
}

pub fn with_head<const N: usize>(
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> impl Iterator<Item = [String; N]> {
    std::iter::once(head.map(String::from)).chain(rows)
}

/// Formats the rows with their columns lined up.
pub fn format_table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows
        .into_iter()
        .map(|row| row.map(|cell| escape_controls(&cell)))
        .collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    // The width is capped, so that one long cell does not pad every row.
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0).min(64));
    let mut text = String::new();
    for row in &rows {
        let cells = row.iter().zip(widths);
        let cells: String = cells
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        text += cells.trim_end();
        text.push('\n');
    }
    text
}

pub fn messages(count: u64) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{} message{ending}", HumanCount(count))
}

pub fn message_progress(total: u64) -> ProgressBar {
    progress("{wide_bar} {human_pos} messages, {eta} left", Some(total))
}

/// Returns a progress bar that is shown until it is dropped, if standard error is a terminal.
pub fn progress(template: &str, length: Option<u64>) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("templates are constants");
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.enable_steady_tick(Duration::from_millis(200));
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
