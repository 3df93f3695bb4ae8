//! Which threads give way on a busy machine, so that bulk work does not make messages late.

/// Steps of niceness. On Linux that belongs to a thread, and to those that it starts.
#[derive(Clone, Copy)]
pub enum Priority {
    /// Publishers wait for commits, and releases do not.
    Commits = 5,
    /// Checkpoints, and what an operator asks for. Any lower, and they could starve.
    Bulk = 15,
}

impl Priority {
    pub fn apply_to_this_thread(self) {
        let _ = rustix::process::nice(self as i32);
    }
}
