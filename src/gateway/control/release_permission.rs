//! Checks that xdelay's own user will be able to release a message later. This is step 3 of the
//! permission check that `session/authorize.rs` describes, and a bind makes the same check.

use bytes::Bytes;

use super::error::{NOT_FOUND, TaskError};
use super::shared_state::Control;
use crate::broker::BrokerError;
use crate::message::Target;

impl Control {
    /// Refuses a message that xdelay's user could never release, and otherwise returns the largest
    /// body that the user is known to be able to release.
    pub(super) async fn check_release(
        &self,
        addresses: &[(Target, Bytes)],
        body_bytes: usize,
    ) -> Result<usize, TaskError> {
        let (check, connections) = (
            &self.context.release_check,
            &self.context.publish_connections,
        );
        match check.check(connections, addresses, body_bytes).await {
            // A 404 is temporary: the client has seen the exchange on its own node, and xdelay's
            // node may lag behind.
            Err(BrokerError::ChannelClosed(close)) if close.code == NOT_FOUND => Ok(body_bytes),
            checked => Ok(checked?),
        }
    }
}
