//! This target imports arbitrary bytes as an export, and checks that the result does not depend on
//! how the upload is cut into chunks.

#![no_main]

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::stream;
use tokio::runtime::{Builder, Runtime};
use xdelay::backup::{Import, Imported};
use xdelay::store::local::Local;
use xdelay::telemetry::Metrics;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().build().unwrap());
static IMPORT: LazyLock<Import> = LazyLock::new(|| {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/target/store");
    let store = Local::open(
        folder.as_ref(),
        None,
        Metrics::default().commit_seconds.clone(),
    );
    Import {
        store: Arc::new(store.unwrap()),
        metrics: Arc::default(),
        endpoint: None,
        pause: false,
        dry_run: true,
        max_message_bytes: None,
    }
});

libfuzzer_sys::fuzz_target!(|text: &[u8]| assert_eq!(import(text, usize::MAX), import(text, 61)));

fn import(text: &[u8], chunk_bytes: usize) -> (Result<(), String>, u64, u64) {
    let chunks = text
        .chunks(chunk_bytes)
        .map(|it| Ok::<_, String>(Bytes::copy_from_slice(it)));
    let mut imported = Imported::default();
    let outcome = RUNTIME.block_on(IMPORT.run(&mut stream::iter(chunks), &mut imported));
    (
        outcome.map_err(|error| error.to_string()),
        imported.messages,
        imported.marks,
    )
}
