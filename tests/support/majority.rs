//! This file keeps a quorum queue on a single node from confirming, and lets it confirm again.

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

    /// Stops the vhost's channels that wait for a queue to confirm, so that they never pass a confirm
    /// on. A broken link between two nodes has the same effect.
    pub async fn suspend_unconfirmed_channels(&self, vhost: &str) {
        let suspend = format!(
            "Items = [vhost, messages_unconfirmed], \
             Pids = [P || P <- rabbit_channel:list_local(), \
               [{{_, <<{vhost:?}>>}}, {{_, N}}] <- [catch rabbit_channel:info(P, Items)], N > 0], \
             [_ | _] = [sys:suspend(P) || P <- Pids], persistent_term:put({vhost:?}, Pids)."
        );
        self.ctl(&["eval", &suspend]).await;
    }

    pub async fn resume_channels(&self, vhost: &str) {
        let resume = format!("[catch sys:resume(P) || P <- persistent_term:get({vhost:?})].");
        self.ctl(&["eval", &resume]).await;
    }

    async fn on_quorum_queue(&self, vhost: &str, queue: &str, expression: &str) {
        let name = format!("rabbit_misc:r(<<{vhost:?}>>, queue, <<{queue:?}>>)");
        let find =
            format!("{{ok, Q}} = rabbit_amqqueue:lookup({name}), Server = amqqueue:get_pid(Q)");
        self.ctl(&["eval", &format!("{find}, {expression}.")]).await;
    }
}
