//! Reads from `/proc` how much processor time, memory and disk a process uses.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

/// Times in `/proc` count in this unit.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    /// Returns the processor time used in user space and in the kernel.
    pub fn cpu(self) -> Result<Duration> {
        self.ticks(2)
    }

    /// Returns the processor time of the process and of its children, both running and ended.
    pub fn cpu_with_children(self) -> Result<Duration> {
        let children = self.read(&format!("task/{}/children", self.0))?;
        let cpu = |id: &str| Self(id.parse().ok()?).cpu().ok();
        Ok(children.split(' ').filter_map(cpu).sum::<Duration>() + self.ticks(4)?)
    }

    pub fn peak_memory_bytes(self) -> Result<u64> {
        Ok(self.field("status", "VmHWM:")? * 1024)
    }

    pub fn written_bytes(self) -> Result<u64> {
        self.field("io", "write_bytes:")
    }

    fn ticks(self, counters: usize) -> Result<Duration> {
        let stat = self.read("stat")?;
        let (_, fields) = stat.rsplit_once(") ").context("an unreadable stat")?;
        let ticks = fields
            .split(' ')
            .skip(11)
            .take(counters)
            .map(str::parse::<u32>);
        Ok(TICK * ticks.sum::<Result<u32, _>>()?)
    }

    fn field(self, file: &str, name: &str) -> Result<u64> {
        let text = self.read(file)?;
        let value = text.split_whitespace().skip_while(|it| *it != name).nth(1);
        Ok(value.with_context(|| format!("no {name}"))?.parse()?)
    }

    fn read(self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(format!("/proc/{}/{file}", self.0))?)
    }
}

/// Returns the processor time that all programs and the kernel have used.
pub fn machine_cpu() -> Result<Duration> {
    let stat = fs::read_to_string("/proc/stat")?;
    // User, nice and system time come first.
    let ticks = stat
        .split_whitespace()
        .skip(1)
        .take(3)
        .map(str::parse::<f64>);
    Ok(TICK.mul_f64(ticks.sum::<Result<f64, _>>()?))
}

/// Returns the size of the disk blocks that a folder's files take.
pub fn disk_bytes(folder: &Path) -> Result<u64> {
    let sizes = fs::read_dir(folder)?.map(|entry| Ok(entry?.metadata()?.blocks() * 512));
    sizes.sum()
}
