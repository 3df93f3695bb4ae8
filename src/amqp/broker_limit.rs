//! This file recognises which of the broker's limits has caused a refusal. The broker gives code
//! 530 for most limits and for a missing vhost alike, so only the reply text tells them apart.

use super::Close;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokerLimit {
    ChannelConsumers,
    ConnectionChannels,
    UserChannels,
    NodeChannels,
    UserConnections,
    NodeConnections,
    VhostConnections,
    VhostQueues,
    ClusterQueues,
    ClusterExchanges,
}

/// A reply text belongs to the first limit in this list whose words it contains.
const REPLY_TEXTS: [(&str, BrokerLimit); 10] = [
    ("of consumers per channel", BrokerLimit::ChannelConsumers),
    (
        "the negotiated channel_max",
        BrokerLimit::ConnectionChannels,
    ),
    ("channels opened for user", BrokerLimit::UserChannels),
    ("channels opened on node", BrokerLimit::NodeChannels),
    ("user connection limit (", BrokerLimit::UserConnections),
    ("node connection limit (", BrokerLimit::NodeConnections),
    ("connection limit (", BrokerLimit::VhostConnections),
    ("queue limit in vhost", BrokerLimit::VhostQueues),
    ("queue limit in cluster", BrokerLimit::ClusterQueues),
    (": exchange limit of", BrokerLimit::ClusterExchanges),
];

impl BrokerLimit {
    /// Returns a sentence that names the limit, and the setting that raises it.
    pub fn advice(self) -> String {
        let (what, setting) = match self {
            Self::ChannelConsumers => ("consumers for a channel", "consumer_max_per_channel"),
            Self::ConnectionChannels => ("channels for a connection", "channel_max"),
            Self::UserChannels => ("channels for a user", "the user limit max-channels"),
            Self::NodeChannels => ("channels for a node", "channel_max_per_node"),
            Self::UserConnections => ("connections for a user", "the user limit max-connections"),
            Self::NodeConnections => ("connections for a node", "connection_max"),
            Self::VhostConnections => {
                ("connections for a vhost", "the vhost limit max-connections")
            }
            Self::VhostQueues => ("queues for a vhost", "the vhost limit max-queues"),
            Self::ClusterQueues => ("queues for the cluster", "cluster_queue_limit"),
            Self::ClusterExchanges => ("exchanges for the cluster", "cluster_exchange_limit"),
        };
        format!("This is the broker's limit on {what}: raise {setting}")
    }
}

impl Close {
    /// Returns the limit that the broker has reached, if a limit is the reason for this close.
    pub fn limit(&self) -> Option<BrokerLimit> {
        let mut found = REPLY_TEXTS
            .iter()
            .filter(|(words, _)| self.text.contains(words));
        let (_, limit) = found.next().filter(|_| matches!(self.code, 406 | 530))?;
        Some(*limit)
    }

    /// Returns true if the broker refuses a vhost because the vhost is missing or closed to the
    /// user.
    pub fn is_vhost_refused(&self) -> bool {
        self.code == 530 && self.limit().is_none() && !self.text.ends_with("queried, timeout")
    }

    /// Returns true if the vhost does not exist. The broker says so whatever the user's permissions
    /// are.
    pub fn is_vhost_missing(&self) -> bool {
        self.code == 530 && self.text.ends_with(" not found")
    }
}

#[cfg(test)]
mod tests {
    use super::BrokerLimit::*;
    use super::*;

    #[test]
    fn each_limit_is_told_from_the_others_and_from_a_refused_vhost() {
        let refused = "access to vhost 'v' refused for user 'u'";
        let texts = [
            "reached maximum (10) of consumers per channel",
            "number of channels opened (9) has reached the negotiated channel_max (9)",
            "number of channels opened for user 'u' has reached the maximum allowed user limit of (9)",
            "number of channels opened on node 'n' has reached the maximum allowed limit of (9)",
            "connection refused for user 'u': user connection limit (9) is reached",
            "connection refused: node connection limit (9) is reached",
            &format!("{refused}: connection limit (9) is reached"),
            "cannot declare queue 'q': queue limit in vhost 'v' (9) is reached",
            "cannot declare queue 'q': queue limit in cluster (9) is reached",
            "cannot declare exchange 'e' in vhost 'v': exchange limit of 9 is reached",
        ];
        let close = |text| Close {
            code: 530,
            text: format!("NOT_ALLOWED - {text}"),
        };
        for (text, (_, limit)) in texts.into_iter().zip(REPLY_TEXTS) {
            assert_eq!(close(text).limit(), Some(limit));
            assert!(!close(text).is_vhost_refused());
        }
        assert!(close(refused).is_vhost_refused());
        assert!(UserChannels.advice().ends_with("max-channels"));
    }
}
