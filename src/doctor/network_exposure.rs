//! Checks where passwords and messages cross a network unprotected. Only the operator knows whether
//! that network can be trusted, so the findings are warnings.

use std::net::SocketAddr;

use super::Report;
use crate::store::postgres::Address;

const CHECK: &str = "exposure";

impl Report {
    /// `plain_gateway` is the gateway's address, and is `None` if the gateway is off or serves TLS.
    pub fn check_exposure(
        &mut self,
        http: &str,
        plain_gateway: Option<&str>,
        database: Option<&Address>,
    ) {
        if !is_loopback(http) {
            let text = format!(
                "{http} takes the admin token over plain HTTP, and shows /metrics to anyone"
            );
            let fix = "# Keep that port on a private network, or behind a proxy that adds TLS";
            self.warn(CHECK, text, [fix.into()]);
        }
        if let Some(gateway) = plain_gateway.filter(|it| !is_loopback(it)) {
            let text = format!("the gateway at {gateway} takes passwords and messages without TLS");
            let fix =
                "# Give --gateway-cert-file and --gateway-key-file, unless the network is private";
            self.warn(CHECK, text, [fix.into()]);
        }
        let mut hosts = database.into_iter().flat_map(Address::unverified_hosts);
        if let Some(host) = hosts.find(|host| !is_loopback(host)) {
            let text = format!("no certificate shows that {host} is the database");
            let fix = "# Add sslmode=verify-full to --postgres-url, unless the network is private";
            self.warn(CHECK, text, [fix.into()]);
        }
    }
}

/// Returns true if the address, which is a host with or without a port, is on the loopback
/// interface.
fn is_loopback(address: &str) -> bool {
    let address = address.trim().to_lowercase();
    let ip = address
        .parse()
        .map(|it: SocketAddr| it.ip())
        .or_else(|_| address.parse());
    ip.is_ok_and(|ip| ip.is_loopback()) || address.split(':').next() == Some("localhost")
}
