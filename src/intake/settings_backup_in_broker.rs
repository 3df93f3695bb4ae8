//! Keeps a copy of a vhost's marks and fronts in the broker, so that a new store can find them.
//!
//! AMQP cannot list exchanges or queues, so one message in `x-delayed.settings` lists their names.
//! A name in it counts only if the broker has that mark, front or vhost, so neither an old message
//! nor a made-up one adds anything.
//!
//! The sidecar that holds the vhost's lock replaces the message when the settings change. A sidecar
//! with another store adds a message of its own, which the holder then merges.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::replaced_store;
use super::shared_state::store_failed;
use crate::amqp::methods;
use crate::amqp::{Close, Properties, Property, Publish};
use crate::broker::{
    BrokerError, Channel, ChannelEvent, ChannelRequest, Connection, marks, topology,
};
use crate::context::Context;
use crate::message::Target;
use crate::names;
use crate::store::{Command, DefaultDelay, Front, Mark, ServedVhost};

/// A read waits this long for a message that was counted, because another sidecar may hold it.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// The holder of the lock looks this often for other sidecars' messages, and for a loss of its own.
const CHECK_PERIOD: Duration = Duration::from_secs(5);
/// The message is written again no sooner than this, plus [`PAUSE_PER_NAME`] for each name in it.
const PAUSE: Duration = Duration::from_millis(100);
const PAUSE_PER_NAME: Duration = Duration::from_millis(1);
const PERSISTENT: &[u8] = &[2];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct SettingsMessage {
    /// This is the id of the store that serves the vhost. Only the holder of the lock writes it.
    store: Option<String>,
    /// This is true if a flag of the lock's holder names the vhost.
    is_configured: bool,
    /// These two maps hold the routing type of each mark and the kind of each front, by exchange.
    marks: BTreeMap<String, String>,
    fronts: BTreeMap<String, String>,
    /// This map holds the default delay of each marked exchange that has one.
    default_delays_ms: BTreeMap<String, u64>,
    /// These other vhosts are served too. Only the default vhost's message lists them.
    vhosts: BTreeSet<String>,
}

pub struct SettingsCopy {
    context: Arc<Context>,
    vhost: Arc<str>,
    /// This process last wrote this message, or found it written already.
    written: Option<SettingsMessage>,
    /// [`Self::restore`] found these messages, so they are not adopted or reported a second time.
    restored: Vec<SettingsMessage>,
}

/// These messages were read from the settings queue. They go back to it when this value is dropped.
struct HeldMessages {
    channel: Channel,
    messages: Vec<SettingsMessage>,
    last_tag: Option<u64>,
}

impl SettingsCopy {
    pub fn new(context: Arc<Context>, vhost: Arc<str>) -> Self {
        Self {
            context,
            vhost,
            written: None,
            restored: Vec::new(),
        }
    }

    /// Returns true if a flag names the vhost at a sidecar with another store, and no flag does
    /// here. This sidecar then does not take the lock, even while the other one restarts.
    pub async fn is_claimed_by_another(
        &self,
        connection: &Connection,
    ) -> Result<bool, BrokerError> {
        if self.context.configured_vhosts.contains(&self.vhost) {
            return Ok(false);
        }
        let read = declare_and_read(connection).await?;
        let claims = |it: &SettingsMessage| it.is_configured && it.store != Some(self.store_id());
        let is_claimed = read.messages.iter().any(claims);
        read.requeue().await.map(|()| is_claimed)
    }

    /// Adds the settings that the store lacks from the broker's copy. Only the holder of the lock
    /// calls this.
    pub async fn restore(&mut self, connection: &Connection) -> Result<(), BrokerError> {
        let read = declare_and_read(connection).await?;
        self.adopt(&read.messages, true).await?;
        self.restored = read.messages.clone();
        read.requeue().await
    }

    /// Keeps the broker's copy up to date for the holder of the lock, and never returns.
    pub async fn keep_updating<T>(&mut self, connection: &Connection) -> T {
        let mut changes = self.context.store.config().subscribe();
        loop {
            self.update(connection, true).await;
            let names = self
                .written
                .as_ref()
                .map_or(0, |it| it.marks.len() + it.fronts.len());
            let change = async {
                loop {
                    let _ = changes.changed().await;
                    tokio::time::sleep(PAUSE + PAUSE_PER_NAME * names as u32).await;
                    if self.written != Some(self.current_message(true)) {
                        break;
                    }
                }
            };
            let _ = timeout(CHECK_PERIOD, change).await;
        }
    }

    /// Adopts what other sidecars have written to the broker's copy, and then updates that copy. A
    /// failure is only logged, since the store has the settings.
    pub async fn update(&mut self, connection: &Connection, holds_lock: bool) {
        if let Err(error) = self.try_update(connection, holds_lock).await {
            let vhost = &*self.vhost;
            tracing::warn!(vhost, "cannot update {}: {error}", names::SETTINGS);
        }
    }

    async fn try_update(
        &mut self,
        connection: &Connection,
        holds_lock: bool,
    ) -> Result<(), BrokerError> {
        let mut channel = connection.channel().await?;
        let count = declare(&mut channel).await?;
        if self.written == Some(self.current_message(holds_lock)) && (count == 1 || !holds_lock) {
            return Ok(());
        }
        let mut read = read(channel, count).await?;
        self.adopt(&read.messages, holds_lock).await?;
        let message = self.current_message(holds_lock);
        for exchange in message.marks.keys() {
            let mut known = read.messages.iter().chain(&self.written);
            if !known.any(|it| it.marks.contains_key(exchange)) {
                match self.ensure_broker_mark(exchange).await {
                    Err(
                        error @ (BrokerError::ChannelClosed(_)
                        | BrokerError::ConnectionClosed(Close { code: 541, .. })),
                    ) => {
                        let vhost = &*self.vhost;
                        tracing::warn!(vhost, exchange, "cannot put the broker's mark: {error}");
                    }
                    outcome => outcome?,
                }
            }
        }
        let is_there = match holds_lock {
            true => read.messages == [message.clone()],
            false => read.messages.iter().any(|it| it.covers(&message)),
        };
        if !is_there {
            let written = timeout(WRITE_TIMEOUT, self.write(&message)).await;
            written
                .map_err(|_| BrokerError::Lost("the broker did not confirm it in time".into()))??;
            if let Some(tag) = read.last_tag.take_if(|_| holds_lock) {
                read.channel.ack(tag, true);
            }
        }
        self.written = Some(message);
        read.requeue().await
    }

    fn current_message(&self, holds_lock: bool) -> SettingsMessage {
        let settings = self.context.store.config();
        let marks = settings.settings_in::<Mark>(&self.vhost).into_iter();
        let fronts = settings.settings_in::<Front>(&self.vhost).into_iter();
        let served = settings.keys::<ServedVhost>();
        let others = served.filter(|it| self.is_default() && *it != self.vhost);
        SettingsMessage {
            store: holds_lock.then(|| self.store_id()),
            is_configured: holds_lock && self.context.configured_vhosts.contains(&self.vhost),
            marks: marks
                .map(|(target, mark)| {
                    (
                        target.exchange.to_string(),
                        String::from_utf8_lossy(&mark.routing_type).into(),
                    )
                })
                .collect(),
            fronts: fronts
                .map(|(target, front)| (target.exchange.to_string(), front.name().into()))
                .collect(),
            default_delays_ms: (settings.settings_in::<DefaultDelay>(&self.vhost).iter())
                .map(|(target, it)| (target.exchange.to_string(), it.delay_ms))
                .collect(),
            vhosts: others.map(|it| it.to_string()).collect(),
        }
    }

    async fn adopt(&self, found: &[SettingsMessage], holds_lock: bool) -> Result<(), BrokerError> {
        let (context, settings) = (&self.context, self.context.store.config());
        let target = |exchange: &str| Target::new(self.vhost.clone(), exchange);
        let mut commands = Vec::new();
        let mut other_store = None;
        let is_new = |it: &&SettingsMessage| {
            Some(*it) != self.written.as_ref() && !self.restored.contains(it)
        };
        for message in found.iter().filter(is_new) {
            for (exchange, kind) in &message.marks {
                // A look-up sets a mark without its routing type.
                let mark = settings.setting::<Mark>(&target(exchange));
                let lacks = mark.is_none_or(|it| it.routing_type.is_empty() && !kind.is_empty());
                if lacks && self.exists_on_broker(marks::exists, exchange).await? {
                    if let Some(&delay_ms) = message.default_delays_ms.get(exchange) {
                        commands.push(Command::set_if_absent(
                            &target(exchange),
                            DefaultDelay { delay_ms },
                        ));
                    }
                    let routing_type = kind.clone().into();
                    commands.push(Command::set(&target(exchange), Mark { routing_type }));
                }
            }
            for (exchange, kind) in &message.fronts {
                let (target, queue) = (target(exchange), names::front(exchange));
                let lacks = !settings.has::<Front>(&target);
                if lacks && self.exists_on_broker(topology::has_queue, &queue).await? {
                    commands.push(Command::set(&target, Front::from_name(kind.as_bytes())));
                }
            }
            for vhost in message.vhosts.iter().filter(|_| self.is_default()) {
                let vhost = Arc::from(&**vhost);
                if context.vhost_states.state(&vhost).is_none() && self.was_served(&vhost).await? {
                    context.vhost_states.request(&vhost, None);
                }
            }
            other_store = other_store.or(message.store.clone().filter(|it| *it != self.store_id()));
        }
        if holds_lock {
            commands.extend(replaced_store::record(context, &self.vhost, other_store));
        }
        if !commands.is_empty() {
            context.store.submit(commands).await.map_err(store_failed)?;
        }
        Ok(())
    }

    /// Declares the broker's mark for an exchange if it is missing, as after an import or an
    /// upgrade. The gateway itself declares the marks that it sets.
    async fn ensure_broker_mark(&self, exchange: &str) -> Result<(), BrokerError> {
        let permit = self
            .context
            .control_connections
            .acquire(&self.vhost)
            .await?;
        let target = Target::new(self.vhost.clone(), exchange);
        let is_marked = || self.context.store.config().has::<Mark>(&target);
        if !marks::exists(&permit.connection, exchange).await? && is_marked() {
            marks::declare(&permit.connection, exchange).await?;
            // A client may have deleted the exchange meanwhile, and made an ordinary one of its
            // name.
            if !is_marked() {
                marks::remove(&permit.connection, exchange).await?;
            }
        }
        Ok(())
    }

    async fn exists_on_broker(
        &self,
        exists: impl AsyncFnOnce(&Connection, &str) -> Result<bool, BrokerError>,
        name: &str,
    ) -> Result<bool, BrokerError> {
        let permit = self
            .context
            .control_connections
            .acquire(&self.vhost)
            .await?;
        match exists(&permit.connection, name).await {
            // RabbitMQ answers 541 in place of 404 for a long name that is not ASCII.
            Err(BrokerError::ConnectionClosed(Close { code: 541, .. })) => Ok(false),
            answer => answer,
        }
    }

    async fn was_served(&self, vhost: &str) -> Result<bool, BrokerError> {
        let ask = async {
            let connection = Connection::open(&self.context.endpoint, vhost, "probe").await?;
            topology::has_queue(&connection, names::SETTINGS).await
        };
        match ask.await {
            Err(BrokerError::ConnectionClosed(_) | BrokerError::ChannelClosed(_)) => Ok(false),
            answer => answer,
        }
    }

    /// Publishes the settings message on the connection for releases, because a broker alarm would
    /// block the intake's connection if that published.
    async fn write(&self, message: &SettingsMessage) -> Result<(), BrokerError> {
        let mut lease = self
            .context
            .publish_connections
            .for_vhost(&self.vhost)
            .pool
            .check_out(ChannelRequest::Shared)
            .await?;
        let channel = &mut lease.channel;
        let mut properties = Properties::default();
        properties.set(Property::DeliveryMode, PERSISTENT);
        let publish = Publish {
            mandatory: true,
            ..Publish::to(names::SETTINGS.as_bytes(), b"")
        };
        let body = serde_json::to_vec(message).unwrap_or_default();
        channel.publish(publish, &properties.encode(), &body);
        channel.flush();
        let ChannelEvent::Ack(_) = channel.next().await? else {
            return Err(BrokerError::Lost("its queue did not take it".into()));
        };
        lease.check_in();
        Ok(())
    }

    fn is_default(&self) -> bool {
        self.context.configured_vhosts[0] == self.vhost
    }

    fn store_id(&self) -> String {
        format!("{:016x}", self.context.store.id())
    }
}

impl SettingsMessage {
    fn covers(&self, other: &Self) -> bool {
        other.marks.keys().all(|it| self.marks.contains_key(it))
            && other.fronts.keys().all(|it| self.fronts.contains_key(it))
            && other.vhosts.is_subset(&self.vhosts)
    }
}

impl HeldMessages {
    /// Requeues the messages that were not acked, and waits until the queue has processed that and
    /// any ack.
    async fn requeue(mut self) -> Result<(), BrokerError> {
        if let Some(tag) = self.last_tag {
            self.channel.send(methods::requeue_up_to(tag));
        }
        topology::queue_counts(&mut self.channel, names::SETTINGS).await?;
        Ok(())
    }
}

/// Declares the settings queue with its exchange, and returns the number of messages in it.
async fn declare(channel: &mut Channel) -> Result<u32, BrokerError> {
    // The message is written again if it expires, and must not reach a policy's dead-letter
    // exchange.
    let arguments = vec![
        ("x-delivery-limit", topology::DELIVERY_LIMIT.into()),
        ("x-dead-letter-exchange", names::NOWHERE.into()),
    ];
    let depth = topology::declare_quorum_queue(channel, names::SETTINGS, arguments).await?;
    channel
        .call(topology::declare_own_exchange(names::SETTINGS))
        .await?;
    channel
        .call(methods::bind(names::SETTINGS, names::SETTINGS))
        .await?;
    Ok(depth.messages)
}

async fn declare_and_read(connection: &Connection) -> Result<HeldMessages, BrokerError> {
    let mut channel = connection.channel().await?;
    let count = declare(&mut channel).await?;
    read(channel, count).await
}

async fn read(channel: Channel, count: u32) -> Result<HeldMessages, BrokerError> {
    let mut read = HeldMessages {
        channel,
        messages: Vec::new(),
        last_tag: None,
    };
    if count == 0 {
        return Ok(read);
    }
    read.channel.send(methods::consume(names::SETTINGS));
    let mut is_cancelled = false;
    // The broker answers the consume first, and the cancel after its last delivery.
    let mut replies = 0;
    while replies < 2 {
        let event = match is_cancelled {
            true => Ok(read.channel.next().await),
            false => timeout(READ_TIMEOUT, read.channel.next()).await,
        };
        let has_timed_out = event.is_err();
        match event.ok().transpose()? {
            Some(ChannelEvent::Delivered(delivered)) => {
                // Whoever may write to the default exchange can reach the queue too.
                let message = serde_json::from_slice(&delivered.content.body).ok();
                let message = message.filter(|_| delivered.exchange == names::SETTINGS);
                read.messages.push(message.unwrap_or_default());
                read.last_tag = Some(delivered.tag);
            }
            Some(ChannelEvent::Reply(_)) => replies += 1,
            _ => {}
        }
        if !is_cancelled && (has_timed_out || read.messages.len() >= count as usize) {
            read.channel.send(methods::stop_consuming(names::SETTINGS));
            is_cancelled = true;
        }
    }
    Ok(read)
}
