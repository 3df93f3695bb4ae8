//! Simulates a client that sends random methods on a few channels, and checks every reply.

use std::collections::{BTreeMap, BTreeSet};

use super::*;
use crate::amqp::{Acknowledgement, ContentAssembler, Method};

/// The last two channel numbers are those that the gateway takes first for its control channel.
const CHANNELS: [u16; 3] = [1, u16::MAX, u16::MAX - 1];

pub struct Client {
    pub out: Vec<u8>,
    pub unread: BytesMut,
    pub refusals: usize,
    /// This map has, for each delivered message, the delayed copy that was published before its
    /// ack.
    pub copies: BTreeMap<u64, u64>,
    channels: BTreeMap<u16, ClientChannel>,
    last_number: u64,
    /// The client has been told that these delayed messages are safe. Those in `discarded` were
    /// never committed, and must not be stored.
    promised: Vec<u64>,
    discarded: Vec<u64>,
    /// This field has the channel, the tag and the content so far of the incoming delivery.
    incoming: Option<(u16, u64, ContentAssembler)>,
    is_closing: bool,
}

#[derive(Default)]
struct ClientChannel {
    mode: Option<MethodId>,
    /// The client sends nothing on the channel until this reply arrives.
    awaited: Option<MethodId>,
    /// The client has sent a publish that will be refused.
    expects_refusal: bool,
    published: u64,
    /// This map has the message of each confirm number, and whether the message is delayed.
    unconfirmed: BTreeMap<u64, (u64, bool)>,
    /// The reply to a commit or a close will settle these delayed messages.
    unsettled: Vec<u64>,
    /// This map has the message number of each unacked delivery tag.
    deliveries: BTreeMap<u64, u64>,
}

impl Client {
    /// Returns a client that sends its whole handshake at once.
    pub fn new() -> Self {
        let mut out = Vec::new();
        methods::put(&mut out, 0, methods::CONNECTION_START_OK, |out| {
            out.put_slice(b"\0\0\0\0\x05PLAIN\0\0\0\x04\0a\0b\0");
        });
        put_tuning(&mut out, methods::CONNECTION_TUNE_OK, CHANNELS.len() as u16);
        methods::put(&mut out, 0, methods::CONNECTION_OPEN, |out| {
            out.put_slice(b"\x01/\0\0")
        });
        Self {
            out,
            unread: BytesMut::new(),
            refusals: 0,
            copies: BTreeMap::new(),
            channels: BTreeMap::new(),
            last_number: 0,
            promised: Vec::new(),
            discarded: Vec::new(),
            incoming: None,
            is_closing: false,
        }
    }

    pub fn act(&mut self, random: &mut Rng) {
        let channel = random.choice(CHANNELS).unwrap();
        let Some(state) = self.channels.get_mut(&channel) else {
            let modes = [
                None,
                Some(methods::CONFIRM_SELECT),
                Some(methods::TX_SELECT),
            ];
            return self.open(channel, random.choice(modes).unwrap());
        };
        let (key, delay) = ([b'a' + random.u8(..20)], Some(Value::integer(1000)));
        let bytes = random.choice([8, 8, 8, 10_000]).unwrap();
        match random.u8(..60) {
            _ if state.awaited.is_some() => {}
            0 => {
                methods::put_normal_close(&mut self.out, channel);
                state.awaited = Some(methods::CHANNEL_CLOSE_OK);
            }
            1 => {
                state.expects_refusal = true;
                match random.u8(..4) {
                    0 => self.publish(channel, FORBIDDEN, None, bytes),
                    1 => self.publish(channel, FORBIDDEN, delay, bytes),
                    2 => self.publish(channel, &key, Some(Value::text(b"soon")), bytes),
                    _ => self.publish(channel, &key, delay, 30_000),
                };
            }
            2..10 if state.mode == Some(methods::TX_SELECT) => {
                methods::put_without_fields(&mut self.out, channel, methods::TX_COMMIT);
                state.awaited = Some(methods::TX_COMMIT_OK);
            }
            10..13 if state.mode == Some(methods::TX_SELECT) => {
                methods::put_without_fields(&mut self.out, channel, methods::TX_ROLLBACK);
                self.discarded.append(&mut state.unsettled);
                state.awaited = Some(simulated_broker::ROLLBACK_OK);
            }
            13..28 if !state.deliveries.is_empty() && !state.expects_refusal => {
                let (tag, original) = state.deliveries.pop_first().unwrap();
                let copy = self.publish(channel, &key, delay, bytes);
                self.copies.insert(original, copy);
                // After a rollback, a `multiple` would also cover the acks that were rolled back.
                let multiple =
                    random.bool() && self.channels[&channel].mode != Some(methods::TX_SELECT);
                let requeue = false;
                Acknowledgement {
                    tag,
                    multiple,
                    requeue,
                }
                .put_ack(&mut self.out, channel);
            }
            28..42 => _ = self.publish(channel, &key, None, bytes),
            _ => _ = self.publish(channel, &key, delay, bytes),
        }
    }

    pub fn open_plain_channel(&mut self) {
        self.open(1, None);
    }

    pub fn publish_held(&mut self, bytes: usize) {
        self.publish(1, b"key", Some(Value::integer(1000)), bytes);
    }

    pub fn close(&mut self) {
        for (&channel, state) in &mut self.channels {
            methods::put_normal_close(&mut self.out, channel);
            state.awaited = Some(methods::CHANNEL_CLOSE_OK);
        }
        methods::put_normal_close(&mut self.out, 0);
        self.is_closing = true;
    }

    /// Returns true if the client has sent all its output and has every reply that it expects.
    pub fn has_all_replies(&self) -> bool {
        let is_answered = |it: &ClientChannel| {
            it.awaited.is_none() && it.unconfirmed.is_empty() && !it.expects_refusal
        };
        self.out.is_empty() && !self.is_closing && self.channels.values().all(is_answered)
    }

    pub fn check_the_store(&self, truth: &GroundTruth) {
        let durable = BTreeSet::from_iter(truth.durable.iter().copied());
        assert_eq!(durable.len(), truth.durable.len(), "stored twice");
        assert!(self.promised.iter().all(|it| durable.contains(it)));
        assert!(!self.discarded.iter().any(|it| durable.contains(it)));
    }

    pub fn read(&mut self, truth: &GroundTruth) {
        while let Some(frame) = next_frame(&mut self.unread) {
            let Some((channel, tag, assembly)) = &mut self.incoming else {
                if frame.kind != FrameKind::Heartbeat {
                    self.on_method(&frame, truth);
                }
                continue;
            };
            assert_eq!(frame.channel, *channel, "a frame inside a message");
            if let Some(content) = assembly.push(&frame).unwrap() {
                let headers = Properties::parse(&content.properties).unwrap().headers;
                assert!(headers.get("x-delay").is_none(), "an early delivery");
                let state = self.channels.get_mut(channel).unwrap();
                state.deliveries.insert(*tag, number(&content.body));
                self.incoming = None;
            }
        }
    }

    fn open(&mut self, channel: u16, mode: Option<MethodId>) {
        methods::put(&mut self.out, channel, methods::CHANNEL_OPEN, |out| {
            out.push(0)
        });
        mode.inspect(|&select| methods::put_without_fields(&mut self.out, channel, select));
        methods::put(&mut self.out, channel, methods::CONSUME, |out| {
            out.put_slice(b"\0\0\x01q\0\0\0\0\0\0");
        });
        let awaited = Some(methods::CONSUME_OK);
        self.channels.insert(
            channel,
            ClientChannel {
                mode,
                awaited,
                ..ClientChannel::default()
            },
        );
    }

    fn publish(&mut self, channel: u16, key: &[u8], delay: Option<Value<'_>>, bytes: usize) -> u64 {
        self.last_number += 1;
        let (number, state) = (self.last_number, self.channels.get_mut(&channel).unwrap());
        state.published += 1;
        match state.mode {
            Some(methods::CONFIRM_SELECT) => {
                _ = state
                    .unconfirmed
                    .insert(state.published, (number, delay.is_some()))
            }
            None if state.expects_refusal => {}
            _ => state.unsettled.extend(delay.is_some().then_some(number)),
        }
        Publish::to(DELAYED, key).put(&mut self.out, channel);
        put_message(&mut self.out, channel, number, delay, bytes);
        number
    }

    fn on_method(&mut self, frame: &Frame, truth: &GroundTruth) {
        let (channel, id) = (frame.channel, methods::read_id(frame).unwrap().0);
        assert_ne!(id, methods::CONNECTION_CLOSE, "{frame:?}");
        if channel == 0 {
            self.is_closing &= id != methods::CONNECTION_CLOSE_OK;
            return;
        }
        let state = self.channels.get_mut(&channel).unwrap();
        let is_plain = state.mode.is_none();
        match Method::parse(frame.payload()).unwrap() {
            Method::Deliver(it) => {
                self.incoming = Some((channel, it.tag, ContentAssembler::default()))
            }
            Method::Ack(settle) | Method::Nack(settle) => {
                assert!(state.unconfirmed.contains_key(&settle.tag), "{settle:?}");
                let first = if settle.multiple { 0 } else { settle.tag };
                for (_, (number, is_delayed)) in state
                    .unconfirmed
                    .extract_if(first..=settle.tag, |_, _| true)
                {
                    let truth = match (id, is_delayed) {
                        (methods::ACK, true) => &truth.durable,
                        (methods::ACK, false) => &truth.enqueued,
                        _ => &truth.nacked,
                    };
                    assert!(truth.contains(&number), "{settle:?} for {number}");
                }
            }
            Method::ChannelClose(close) => {
                assert!(state.expects_refusal, "{close}");
                self.refusals += 1;
                methods::put_without_fields(&mut self.out, channel, methods::CHANNEL_CLOSE_OK);
                let outcome = if is_plain {
                    &mut self.promised
                } else {
                    &mut self.discarded
                };
                outcome.append(&mut state.unsettled);
                if state.awaited != Some(methods::CHANNEL_CLOSE_OK) {
                    self.channels.remove(&channel);
                }
            }
            _ if [methods::CHANNEL_OPEN_OK, methods::TX_SELECT_OK].contains(&id) => {}
            _ => {
                assert_eq!(
                    state.awaited.take(),
                    Some(id),
                    "a reply that nobody asked for"
                );
                if id == methods::TX_COMMIT_OK || is_plain {
                    assert!(state.unsettled.iter().all(|it| truth.durable.contains(it)));
                    self.promised.append(&mut state.unsettled);
                }
                if id == methods::CHANNEL_CLOSE_OK {
                    self.discarded.append(&mut state.unsettled);
                    self.channels.remove(&channel);
                }
            }
        }
    }
}
