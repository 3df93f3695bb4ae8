//! This file keeps values that are loaded from files, such as certificates and passwords, and loads
//! them again when the files change.
//!
//! Related files are replaced one after the other, and a file can be read while it is half written.
//! So a failure to load keeps the last good value.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::watch;

/// This list has every reloading value that is backed by files, for [`refresh_all`].
static REGISTRY: Mutex<Vec<Weak<dyn Refresh>>> = Mutex::new(Vec::new());

/// An `Update` loads a new value, given the last good one. Its error is logged, and so must hold no
/// secret.
type Update<T> = Box<dyn Fn(&T) -> anyhow::Result<T> + Send + Sync>;

#[derive(Clone)]
pub struct Reloading<T>(Arc<WatchedFiles<T>>);

struct WatchedFiles<T> {
    files: Vec<PathBuf>,
    update: Update<T>,
    /// This is what each file held at the last attempt to load, or `None` if it was unreadable.
    seen: Mutex<Vec<Option<Vec<u8>>>>,
    value: watch::Sender<T>,
}

trait Refresh: Send + Sync {
    fn refresh(&self, even_unchanged: bool);
}

impl<T: Clone + Send + Sync + 'static> Reloading<T> {
    pub fn new(
        files: Vec<PathBuf>,
        load: impl Fn() -> anyhow::Result<T> + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        let seen = read(&files);
        Ok(Self::start(load()?, files, seen, Box::new(move |_| load())))
    }

    /// Wraps a secret that was read from `file`. With no file, the secret never changes. `update`
    /// gets the last good value and the file's new text.
    pub fn secret(
        first: T,
        file: Option<&SecretFile>,
        update: impl Fn(&T, &str) -> anyhow::Result<T> + Send + Sync + 'static,
    ) -> Self {
        let Some(SecretFile { path, content }) = file.cloned() else {
            return Self::start(first, Vec::new(), Vec::new(), Box::new(|it| Ok(it.clone())));
        };
        let (files, seen) = (vec![path.clone()], vec![Some(content.into_bytes())]);
        let update = move |last: &T| update(last, SecretFile::read(&path)?.text());
        Self::start(first, files, seen, Box::new(update))
    }

    fn start(
        first: T,
        mut files: Vec<PathBuf>,
        seen: Vec<Option<Vec<u8>>>,
        update: Update<T>,
    ) -> Self {
        // A pipe can be read only once, so a value that came from one is never reloaded.
        if files.iter().any(|it| it.exists() && !it.is_file()) {
            files.clear();
        }
        let source = Arc::new(WatchedFiles {
            files,
            update,
            seen: Mutex::new(seen),
            value: watch::Sender::new(first),
        });
        if !source.files.is_empty() {
            let mut all = REGISTRY.lock();
            all.retain(|it| it.strong_count() > 0);
            all.push(Arc::downgrade(&source) as _);
        }
        Self(source)
    }

    /// Returns the value, after reloading it if its files have changed. Reading a few small files
    /// costs far less than the handshake or the request that needs the value.
    pub fn current(&self) -> T {
        self.0.refresh(false);
        self.0.value.borrow().clone()
    }

    /// Returns a receiver that wakes whenever the files have been loaded again.
    pub fn changes(&self) -> watch::Receiver<T> {
        self.0.value.subscribe()
    }
}

impl<T: Clone + Send + Sync> Refresh for WatchedFiles<T> {
    fn refresh(&self, even_unchanged: bool) {
        let files = &self.files;
        if files.is_empty() {
            return;
        }
        let mut seen = self.seen.lock();
        let contents = read(files);
        if contents == *seen && !even_unchanged {
            return;
        }
        *seen = contents;
        let last = self.value.borrow().clone();
        match (self.update)(&last) {
            Ok(value) => {
                tracing::info!(?files, "reloaded");
                self.value.send_replace(value);
            }
            Err(error) => tracing::warn!(?files, "keeping the last good value: {error:#}"),
        }
    }
}

/// Reloads each value whose files have changed, or every value if `even_unchanged` is set.
pub fn refresh_all(even_unchanged: bool) {
    let all = REGISTRY.lock().clone();
    all.iter()
        .filter_map(Weak::upgrade)
        .for_each(|it| it.refresh(even_unchanged));
}

/// A `SecretFile` has the path of a file that holds a secret, and the content that was read from
/// it.
#[derive(Clone)]
pub struct SecretFile {
    path: PathBuf,
    content: String,
}

impl SecretFile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let content = fs::read_to_string(path);
        Ok(Self {
            content: content.with_context(|| format!("cannot read {}", path.display()))?,
            path: path.into(),
        })
    }

    /// Returns the content without a byte order mark and surrounding white space, which editors
    /// add.
    pub fn text(&self) -> &str {
        self.content.trim_start_matches('\u{feff}').trim()
    }
}

fn read(files: &[PathBuf]) -> Vec<Option<Vec<u8>>> {
    let read = |file: &PathBuf| file.is_file().then(|| fs::read(file).ok())?;
    files.iter().map(read).collect()
}
