//! Checks that the data folder is writable, lasting, large enough and quick to sync.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use rustix::fs::Access;

use super::Report;
use crate::shell::quote;
use crate::store::local::MIN_FREE_BYTES;

const CHECK: &str = "disk";
const LOW_BYTES: u64 = 1 << 30;
/// A slower sync earns a warning, because every confirm to a publisher waits for a sync.
const SYNC_MAX: Duration = Duration::from_millis(50);
const SYNCS: usize = 9;
/// Linux identifies tmpfs, ramfs and overlayfs by these numbers.
const EPHEMERAL_FILE_SYSTEMS: [u32; 3] = [0x0102_1994, 0x8584_58f6, 0x794c_7630];

impl Report {
    pub fn check_disk(&mut self, data_dir: &Path) {
        if let Err(error) = self.try_check_disk(data_dir) {
            let folder = quote(&data_dir.to_string_lossy());
            let (user, group) = (rustix::process::getuid(), rustix::process::getgid());
            let fix = [
                format!("sudo mkdir -p {folder}"),
                format!(
                    "sudo chown -R {}:{} {folder}",
                    user.as_raw(),
                    group.as_raw()
                ),
            ];
            self.fail(CHECK, format!("cannot write to {folder}: {error}"), fix);
        }
    }

    fn try_check_disk(&mut self, data_dir: &Path) -> io::Result<()> {
        let data_dir = std::path::absolute(data_dir)?;
        let shown = quote(&data_dir.to_string_lossy());
        // The sidecar would create a missing folder, so the nearest folder that exists is checked.
        let folder = data_dir.ancestors().find(|it| it.exists());
        let folder = folder.ok_or(io::ErrorKind::NotFound)?;
        let disk = rustix::fs::statvfs(folder)?;
        let free_bytes = disk.f_bavail * disk.f_frsize;
        let free_space = format!("{shown} has {} free", ByteSize(free_bytes));
        let free_space_fix = || {
            let command = format!("df -h {}", quote(&folder.to_string_lossy()));
            ["# Enlarge this disk, or free space on it:".into(), command]
        };
        // The store keeps the other half of its reserve in a file, which does not count as free
        // space.
        if free_bytes < MIN_FREE_BYTES / 2 {
            let text = format!("{free_space}, so the store cannot grow");
            self.fail(CHECK, text, free_space_fix());
            return Ok(());
        }
        if folder == data_dir {
            for entry in fs::read_dir(folder)? {
                let path = entry?.path();
                if path.is_file() {
                    rustix::fs::access(&path, Access::READ_OK | Access::WRITE_OK)?;
                }
            }
        }
        let sync = sync_time(folder)?;
        let text = format!("{free_space}, and a sync takes {sync:.1?}");
        if EPHEMERAL_FILE_SYSTEMS.contains(&(rustix::fs::statfs(folder)?.f_type as u32)) {
            let text =
                format!("{shown} is in memory or in a container's own layer, and goes with it");
            let fix = ["# Mount a volume there, or give --data-dir a folder on a disk".into()];
            self.warn(CHECK, text, fix);
        } else if free_bytes < LOW_BYTES {
            self.warn(CHECK, text, free_space_fix());
        } else if sync > SYNC_MAX {
            let fix = ["# Give --data-dir a folder on a local SSD".into()];
            self.warn(CHECK, text, fix);
        } else {
            self.ok(CHECK, text);
        }
        Ok(())
    }
}

/// Returns the median time of a few small durable writes.
fn sync_time(folder: &Path) -> io::Result<Duration> {
    let path = folder.join(format!(".xdelay-doctor-{}", std::process::id()));
    let mut file = File::create_new(&path)?;
    fs::remove_file(&path)?;
    let mut times = [Duration::ZERO; SYNCS];
    for time in &mut times {
        let started = Instant::now();
        file.write_all(&[0; 512])?;
        file.sync_data()?;
        *time = started.elapsed();
    }
    times.sort();
    Ok(times[SYNCS / 2])
}
