//! Checks that PostgreSQL is reachable, writable and configured to keep messages durably.

use super::Report;
use crate::shell::quote;
use crate::store::postgres::{self, Address};

const CHECK: &str = "database";

impl Report {
    pub async fn check_database(&mut self, address: &Address) {
        let found = match postgres::inspect(address).await {
            Ok(found) => found,
            Err(error) => {
                let fix = ["# Start PostgreSQL, or correct --postgres-url".into()];
                return self.fail(CHECK, error.to_string(), fix);
            }
        };
        let psql = |statement: &str| {
            let [database, statement] = [&found.database, statement].map(quote);
            format!("psql --dbname {database} --command {statement}")
        };
        let as_superuser = || "# As a superuser:".into();
        let server = format!("PostgreSQL {}", found.version);
        if found.is_read_only {
            let fix = ["# Put the primary in --postgres-url".into()];
            self.fail(CHECK, format!("{server} takes no writes here"), fix);
        } else if let Some(grant) = &found.missing_grant {
            let text = "the role can neither use nor create the schema xdelay";
            self.fail(CHECK, text.into(), [as_superuser(), psql(grant)]);
        } else if !found.has_fsync {
            let text = format!("{server} runs without fsync, so a power cut loses messages");
            let fix = ["ALTER SYSTEM SET fsync = on", "SELECT pg_reload_conf()"].map(psql);
            self.warn(CHECK, text, [&[as_superuser()][..], &fix].concat());
        } else if !found.writes_full_pages {
            let text =
                format!("{server} runs without full_page_writes, so a power cut can damage it");
            let fix = "# Turn that on, unless the storage never tears a page";
            self.warn(CHECK, text, [fix.into()]);
        } else if !found.awaits_standby {
            let text = "commits wait for no standby, so a failover can lose the last messages";
            let fix = "# Name one in synchronous_standby_names, unless the storage replicates";
            self.warn(CHECK, text.into(), [fix.into()]);
        } else {
            self.ok(CHECK, format!("{server} takes durable writes"));
        }
    }
}
