//! This file says how long the database may take over a transaction of a given size.

use std::time::Duration;

use crate::store::Command;

/// The database counts as unavailable if it takes longer than this over an ordinary transaction.
pub const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// A transaction whose [`cost_bytes`] is greater may be idle, or slow, for longer than others.
pub const LARGE_TRANSACTION_BYTES: usize = 8 << 20;
const ROW_COST_BYTES: usize = 1024;

/// Estimates what the commands cost the network and both ends, in bytes. Even an empty row has a
/// cost.
pub fn cost_bytes(commands: &[Command]) -> usize {
    commands.iter().map(|it| it.bytes() + ROW_COST_BYTES).sum()
}

/// Returns the extra time that a slow network is allowed for this many bytes: a second for each 4
/// MiB, up to ten minutes.
pub fn transfer_time(bytes: usize) -> Duration {
    Duration::from_secs((bytes >> 22).min(600) as u64)
}
