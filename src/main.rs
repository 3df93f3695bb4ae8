//! The `xdelay` binary sets up the allocator and runs the command line.

use std::process::ExitCode;

use mimalloc::sys::{mi_option_arena_purge_immediate_size, mi_option_purge_delay};

const PURGE_DELAY_MS: std::ffi::c_long = 25;
const LARGE_BLOCK_KIB: std::ffi::c_long = 2048;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // By default, freed memory counts against a container's limit for seconds, and in that time
    // checkpoints and large messages free hundreds of megabytes. So large blocks go back to the
    // system at once. Small blocks go back after a short delay, which is quicker.
    mimalloc::option_set(mi_option_purge_delay, PURGE_DELAY_MS);
    mimalloc::option_set(mi_option_arena_purge_immediate_size, LARGE_BLOCK_KIB);
    xdelay::cli::main()
}
