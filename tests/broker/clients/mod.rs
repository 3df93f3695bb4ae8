//! These tests run programs that were written for the delayed message plugin through the gateway.
//!
//! The tests share one gateway that they start, unless `XDELAY_TEST_GATEWAY_URL` names another, or
//! `XDELAY_TEST_PLUGIN_URL` names a broker with the plugin. Where the gateway and the plugin
//! differ, a test asserts the behaviour of each.

mod declarations;
mod differences;
mod frameworks;
mod programs;
mod routing;
mod test_connection;
