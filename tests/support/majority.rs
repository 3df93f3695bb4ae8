//! This file takes a quorum queue's majority away on a single node, and gives it back.

use super::broker::Broker;

impl Broker {
    /// Gives the queue a second member that never runs.
    pub async fn take_majority(&self, vhost: &str, queue: &str) {
        let add = "{ok, _, _} = ra:add_member(Server, {absent_member, node()})";
        self.on_quorum_queue(vhost, queue, add).await;
    }

    pub async fn restore_majority(&self, vhost: &str, queue: &str) {
        let shrink = "ok = ra_server_proc:force_shrink_members_to_current_member(Server)";
        self.on_quorum_queue(vhost, queue, shrink).await;
    }

    async fn on_quorum_queue(&self, vhost: &str, queue: &str, expression: &str) {
        let name = format!("rabbit_misc:r(<<{vhost:?}>>, queue, <<{queue:?}>>)");
        let find =
            format!("{{ok, Q}} = rabbit_amqqueue:lookup({name}), Server = amqqueue:get_pid(Q)");
        self.ctl(&["eval", &format!("{find}, {expression}.")]).await;
    }
}
