//! Merges a folder of definitions files as a broker does at boot, in the order of the file names.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::{Map, Value};

/// Two entries of a section define the same thing if they have the same values for these keys.
const IDENTITY: [&str; 5] = ["vhost", "name", "component", "user", "exchange"];

/// Lists the folder's files by name. Subfolders are left out, such as those in which Kubernetes
/// keeps the versions of a mounted volume.
pub fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths: Vec<_> = fs::read_dir(folder)
        .and_then(|entries| entries.map_ok(|it| it.path()).try_collect())
        .with_context(|| format!("cannot read {folder:?}"))?;
    let files = paths.into_iter().filter(|it| !it.is_dir());
    let files = files.sorted().collect_vec();
    ensure!(!files.is_empty(), "the folder {folder:?} has no file in it");
    Ok(files)
}

/// Merges the files. The first definition of an exchange or a queue wins, and the last definition
/// of anything else.
pub fn merge(files: Vec<Value>) -> Value {
    let (mut merged, mut positions) = (Map::new(), HashMap::new());
    let objects = files.into_iter().filter_map(|file| match file {
        Value::Object(sections) => Some(sections),
        _ => None,
    });
    for (section, value) in objects.flatten() {
        let slot = merged.entry(&section).or_insert(Value::Array(Vec::new()));
        match (slot, value) {
            (Value::Array(list), Value::Array(entries)) => {
                for entry in entries {
                    let key = (section.clone(), identity(&entry));
                    let position = *positions.entry(key).or_insert(list.len());
                    match list.get_mut(position) {
                        None => list.push(entry),
                        Some(_) if matches!(&*section, "exchanges" | "queues") => {}
                        Some(earlier) => *earlier = entry,
                    }
                }
            }
            (slot, value) => *slot = value,
        }
    }
    merged.into()
}

/// Returns the key that identifies an entry. An entry without a name or a user, such as a binding,
/// is identified by its whole content.
fn identity(entry: &Value) -> String {
    match entry["name"].is_null() && entry["user"].is_null() {
        true => entry.to_string(),
        false => IDENTITY.map(|key| &entry[key]).iter().join(","),
    }
}
