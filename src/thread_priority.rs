//! Lowers the priority of threads that do bulk work, so that they do not make messages late on a
//! busy machine.

/// Each value is added to a thread's niceness. On Linux, niceness belongs to a single thread, and
/// the threads that it starts inherit it.
#[derive(Clone, Copy)]
pub enum Priority {
    /// Commits rank just below releases: a slow commit delays publishers, but makes no message
    /// late.
    Commits = 5,
    /// Checkpoints and operators' requests run at this priority. At a lower one they could starve.
    Bulk = 15,
}

impl Priority {
    pub fn apply_to_this_thread(self) {
        let _ = rustix::process::nice(self as i32);
    }
}
