//! This file gives a node the old plugin, or a stand-in that has its names and its tables.

use std::fs;
use std::path::Path;

use tempfile::TempDir;
use tokio::process::Command;

use crate::support::{BrokerSetup, installed, output_of, scratch_dir, search_path};

pub const NAME: &str = "rabbitmq_delayed_message_exchange";

/// An `OldPlugin` is the plugins folder of one node. `xdelay migrate shim` puts the shim there too.
pub struct OldPlugin(TempDir);

impl OldPlugin {
    pub async fn stand_in() -> Self {
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/broker/migrate/stand_in");
        let (folder, application) = (scratch_dir(), format!("{NAME}.app"));
        let output = folder.path().join(NAME).join("ebin");
        fs::create_dir_all(&output).unwrap();
        fs::copy(sources.join(&application), output.join(&application)).unwrap();
        let rabbitmq = installed("XDELAY_TEST_RABBITMQ", "rabbitmq-4.2");
        let mut compile = Command::new("erlc");
        compile.env("PATH", search_path(&rabbitmq));
        compile.current_dir(sources).arg("-o").arg(output);
        compile.arg("rabbit_delayed_message.erl");
        output_of(compile.arg("rabbit_exchange_type_delayed_message.erl")).await;
        Self(folder)
    }

    /// Copies the `.ez` file that `XDELAY_TEST_OLD_PLUGIN` names.
    pub fn real() -> Self {
        let file = std::env::var_os("XDELAY_TEST_OLD_PLUGIN");
        let file = file.expect("set XDELAY_TEST_OLD_PLUGIN to the old plugin's .ez file");
        let folder = scratch_dir();
        fs::copy(file, folder.path().join(format!("{NAME}.ez"))).unwrap();
        Self(folder)
    }

    pub fn on(&self, setup: BrokerSetup) -> BrokerSetup {
        setup.plugin_from(self.0.path(), NAME)
    }
}
