//! These tests run programs that were written for the delayed message plugin against xdelay.
//!
//! The tests share one gateway that they start, unless `XDELAY_TEST_GATEWAY_URL` names another, or
//! `XDELAY_TEST_PLUGIN_URL` names a broker with the plugin. With `XDELAY_TEST_WAY=shim` they use the
//! port of a broker with the shim, and no gateway runs. With `gateway-and-shim` they use a gateway in
//! front of such a broker. Where these differ, a test asserts the behaviour of each.

mod declarations;
mod differences;
mod frameworks;
mod programs;
mod routing;
mod test_connection;
