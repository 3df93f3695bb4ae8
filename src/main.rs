use std::process::ExitCode;

use mimalloc::sys::mi_option_purge_delay;

const PURGE_DELAY_MS: std::ffi::c_long = 25;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // Freed memory otherwise counts against a container's limit for seconds, in which checkpoints
    // and large messages free hundreds of megabytes.
    mimalloc::option_set(mi_option_purge_delay, PURGE_DELAY_MS);
    xdelay::cli::main()
}
