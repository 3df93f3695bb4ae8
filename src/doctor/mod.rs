//! The doctor checks what a sidecar depends on, and suggests a fix for each problem. This file
//! defines the report, to which the other files add their findings.
//!
//! The checks are safe beside a running sidecar: they read no message, and leave nothing behind.

mod broker;
mod database;
mod disk;
pub mod fix_commands;
mod management;
mod network_exposure;
mod permissions;
mod policies;
mod shim;
mod topology;

use std::fmt;

use serde::Serialize;

pub use broker::Requirements;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub findings: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub text: String,
    /// The fix consists of lines for a shell. A step that only a person can take is written as a
    /// shell comment.
    pub fix: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// With a warning the sidecar works, but not as well as it could.
    Warn,
    Fail,
}

impl Report {
    pub fn count(&self, level: Level) -> usize {
        self.findings.iter().filter(|it| it.level == level).count()
    }

    fn ok(&mut self, check: &'static str, text: String) {
        self.add(check, Level::Ok, text, Vec::new());
    }

    fn warn(&mut self, check: &'static str, text: String, fix: impl Into<Vec<String>>) {
        self.add(check, Level::Warn, text, fix.into());
    }

    fn fail(&mut self, check: &'static str, text: String, fix: impl Into<Vec<String>>) {
        self.add(check, Level::Fail, text, fix.into());
    }

    fn add(&mut self, check: &'static str, level: Level, text: String, fix: Vec<String>) {
        // The text may quote the broker, which must not be able to send control sequences to the
        // terminal.
        let text = text.replace(char::is_control, " ");
        self.findings.push(Finding {
            check,
            level,
            text,
            fix,
        });
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for finding in &self.findings {
            let level = match finding.level {
                Level::Ok => "ok",
                Level::Warn => "WARN",
                Level::Fail => "FAIL",
            };
            writeln!(f, "{level:5} {:12} {}", finding.check, finding.text)?;
            for line in &finding.fix {
                writeln!(f, "{:21}{line}", "")?;
            }
        }
        Ok(())
    }
}
