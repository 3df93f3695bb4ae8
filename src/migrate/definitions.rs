//! Loads a broker's definitions from a file, a folder or the management API, and reads and edits
//! their entries.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::error::Category;

use super::merge_definitions;
use super::policy_pattern::Pattern;
use crate::management::address::{Address, FORMAT_ADVICE};
use crate::tls;

const SECTIONS: [&str; 10] = [
    "exchanges",
    "queues",
    "bindings",
    "policies",
    "parameters",
    "vhosts",
    "users",
    "permissions",
    "topic_permissions",
    "global_parameters",
];

/// The definitions are kept as untyped JSON, so that fields unknown to xdelay are written back
/// unchanged.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Definitions(Value);

impl From<Value> for Definitions {
    fn from(root: Value) -> Self {
        Self(root)
    }
}

impl Definitions {
    /// Reads a file, a folder, standard input (`-`), or the management API at an `http` or `https`
    /// URL.
    pub fn load(source: &str) -> Result<Self> {
        let source = source.trim();
        if source.contains("://") {
            return Self::parse(&fetch(source)?).context("the management API's answer");
        }
        let path = Path::new(source);
        if source == "-" || !path.is_dir() {
            return Self::read(path);
        }
        let files = merge_definitions::files(path)?;
        let files = files.iter().map(|file| Ok(Self::read(file)?.0));
        Ok(Self(merge_definitions::merge(
            files.collect::<Result<_>>()?,
        )))
    }

    fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        match path == "-" {
            true => std::io::stdin().read_to_end(&mut bytes),
            false => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
        }
        .with_context(|| format!("cannot read {path:?}"))?;
        Self::parse(&bytes).with_context(|| format!("{path:?}"))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).or_else(|error| match error.error_len() {
            None => bail!("it is cut short, in the middle of a character"),
            Some(_) => bail!(
                "it is not UTF-8 text (at byte {}); save it as UTF-8",
                error.valid_up_to()
            ),
        })?;
        let text = text.trim_start_matches('\u{feff}');
        ensure!(!text.trim().is_empty(), "it is empty");
        let root: Value = serde_json::from_str(text).map_err(|error| match error.classify() {
            Category::Eof => anyhow!(
                "it is cut short: the JSON breaks off at line {}",
                error.line()
            ),
            _ => anyhow!("it is not JSON: {error}"),
        })?;

        let sections: Vec<_> = SECTIONS
            .iter()
            .filter_map(|name| Some((name, root.get(name)?)))
            .collect();
        ensure!(
            !sections.is_empty(),
            "it is JSON, but not RabbitMQ definitions: it has no \"exchanges\", \"queues\" or \
             \"vhosts\". `rabbitmqctl export_definitions FILE` writes them"
        );
        for (name, section) in sections {
            let is_list = section
                .as_array()
                .is_some_and(|list| list.iter().all(Value::is_object));
            ensure!(
                is_list,
                "it is not RabbitMQ definitions: {name:?} is not a list of objects"
            );
        }
        Ok(Self(root))
    }

    pub(super) fn section(&self, name: &'static str) -> impl Iterator<Item = Entry<'_>> {
        let values = self.0[name].as_array().into_iter().flatten();
        values.enumerate().map(move |(position, value)| Entry {
            section: name,
            position,
            value,
        })
    }

    pub(super) fn operator_policies(&self) -> impl Iterator<Item = Entry<'_>> {
        self.section("parameters")
            .filter(|it| it.text("component") == "operator_policy")
    }

    /// Returns the vhosts that the definitions mention. In the definitions of a single vhost, its
    /// name is empty.
    pub fn vhosts(&self) -> BTreeSet<&str> {
        let declared = self.section("vhosts").map(|it| it.text("name"));
        let used = ["exchanges", "queues", "policies", "parameters"].map(|it| self.section(it));
        let used = used.into_iter().flatten().map(|it| it.text("vhost"));
        declared.chain(used).collect()
    }

    pub(super) fn set(&mut self, pointer: &str, new: impl Into<Value>) {
        if let Some(value) = self.0.pointer_mut(pointer) {
            *value = new.into();
        }
    }

    /// Adds `entry` to a section, unless an entry there has the same vhost and the same values for
    /// the keys in `identity`.
    pub(super) fn add(&mut self, section: &str, vhost: &str, identity: &[&str], entry: Value) {
        let entry = in_vhost(entry, vhost);
        match &mut self.0[section] {
            Value::Array(entries)
                if entries
                    .iter()
                    .any(|it| has_same_identity(it, &entry, identity)) => {}
            Value::Array(entries) => entries.push(entry),
            absent => *absent = Value::Array(vec![entry]),
        }
    }

    /// Adds `entry` to a section, replacing any entry that has the same vhost and the same values
    /// for the keys in `identity`.
    pub(super) fn replace(&mut self, section: &str, vhost: &str, identity: &[&str], entry: Value) {
        let entry = in_vhost(entry, vhost);
        self.remove(section, |it| has_same_identity(it, &entry, identity));
        self.add(section, vhost, identity, entry);
    }

    pub(super) fn remove(&mut self, section: &str, is_unwanted: impl Fn(&Value) -> bool) {
        if let Some(Value::Array(entries)) = self.0.get_mut(section) {
            entries.retain(|entry| !is_unwanted(entry));
        }
    }
}

fn in_vhost(mut entry: Value, vhost: &str) -> Value {
    // Entries in the definitions of a single vhost have no `vhost` key.
    if !vhost.is_empty() {
        entry["vhost"] = vhost.into();
    }
    entry
}

fn has_same_identity(one: &Value, other: &Value, identity: &[&str]) -> bool {
    identity
        .iter()
        .chain(&["vhost"])
        .all(|key| one[key] == other[key])
}

/// An entry is one exchange, queue, binding, policy or parameter in the definitions.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    section: &'static str,
    position: usize,
    pub value: &'a Value,
}

impl<'a> Entry<'a> {
    /// Returns the string at a path such as `arguments/x-delayed-type`, or `""` if there is none.
    pub fn text(&self, path: &str) -> &'a str {
        self.at(path).as_str().unwrap_or_default()
    }

    /// Returns the keys and values of the object at a path. Some brokers export a nested object as
    /// a list of pairs.
    pub fn fields(&self, path: &str) -> Vec<(&'a str, &'a Value)> {
        match self.at(path) {
            Value::Object(fields) => fields.iter().map(|(key, value)| (&**key, value)).collect(),
            pairs => pairs
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|pair| Some((pair[0].as_str()?, &pair[1])))
                .collect(),
        }
    }

    fn at(&self, path: &str) -> &'a Value {
        path.split('/').fold(self.value, |value, key| &value[key])
    }

    /// Names the entry in a message, as in `queue "work" in vhost "/"`.
    pub fn describe(&self, kind: &str) -> String {
        format!("{kind} {:?}{}", self.text("name"), self.vhost_suffix())
    }

    pub fn vhost_suffix(&self) -> String {
        vhost_suffix(self.text("vhost"))
    }

    /// Returns a function that takes a vhost and an exchange, and says whether this policy applies
    /// to them. A pattern that only the broker's richer regular expressions can read is assumed to
    /// match.
    pub fn policy_matcher(self) -> impl Fn(&str, &str) -> bool + 'a {
        let for_exchanges = matches!(self.text("apply-to"), "" | "all" | "exchanges");
        let pattern = Pattern::new(self.text("pattern"));
        move |vhost, exchange| {
            for_exchanges
                && vhost == self.text("vhost")
                && pattern.as_ref().is_none_or(|p| p.matches(exchange))
        }
    }

    /// Returns the JSON pointer from the root of the definitions to `path` within this entry.
    pub fn pointer(&self, path: &str) -> String {
        format!("/{}/{}/{path}", self.section, self.position)
    }
}

/// Returns the text that follows a name in an error message, to say which vhost the name is in.
pub(super) fn vhost_suffix(vhost: &str) -> String {
    match vhost {
        "" => String::new(),
        vhost => format!(" in vhost {vhost:?}"),
    }
}

fn fetch(url: &str) -> Result<Vec<u8>> {
    let Address { base, vhost, login } = Address::parse(url)?;
    let login = login.context(FORMAT_ADVICE)?;
    let address = format!("{base}/definitions{vhost}");
    let response = ureq::get(&address)
        .header("authorization", login.authorization())
        .config()
        .tls_config(tls::http_config(None)?)
        .timeout_connect(Some(Duration::from_secs(10)))
        .timeout_global(Some(Duration::from_secs(300)))
        .build()
        .call();
    match response {
        Err(ureq::Error::StatusCode(401 | 403)) => {
            bail!(
                "{address} refused the login: check the password, and that the user has the administrator tag"
            )
        }
        response => response
            .and_then(|mut response| response.body_mut().with_config().read_to_vec())
            .with_context(|| format!("cannot read {address}")),
    }
}
