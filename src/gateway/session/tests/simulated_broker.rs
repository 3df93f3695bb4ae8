//! Simulates a broker that is as strict as RabbitMQ, and checks that an ack never loses a message.

use std::collections::BTreeMap;

use super::*;
use crate::amqp::{Acknowledgement, ContentAssembler, Method};

pub const ROLLBACK_OK: MethodId = (90, 31);

pub struct Broker {
    pub out: Vec<u8>,
    pub unread: BytesMut,
    /// The gateway has acked this many of the messages that the broker delivered early.
    pub acked_early: usize,
    channels: BTreeMap<u16, BrokerChannel>,
    last_number: u64,
}

#[derive(Default)]
struct BrokerChannel {
    mode: Option<MethodId>,
    is_closing: bool,
    is_consuming: bool,
    is_committing: bool,
    /// This field says whether the incoming publish will be refused, and assembles its content.
    incoming: Option<(bool, ContentAssembler)>,
    published: u64,
    /// This map says for each confirm number whether the publish will be acked or nacked.
    unconfirmed: BTreeMap<u64, bool>,
    delivered: u64,
    /// This map has the message number of each delivery tag, and whether the message is early.
    unacked: BTreeMap<u64, (u64, bool)>,
    acked: BTreeMap<u64, (u64, bool)>,
}

impl Broker {
    pub fn new() -> Self {
        Self {
            out: Vec::new(),
            unread: BytesMut::new(),
            acked_early: 0,
            channels: BTreeMap::new(),
            last_number: 1 << 32,
        }
    }

    pub fn is_idle(&self) -> bool {
        let awaits_ack =
            |it: &BrokerChannel| it.mode.is_none() && it.unacked.values().any(|it| it.1);
        self.out.is_empty() && !self.channels.values().any(awaits_ack)
    }

    /// Sends confirms in any order and finishes commits. With `busy`, it also delivers a message.
    pub fn act(&mut self, random: &mut Rng, busy: bool) {
        let Some((&channel, state)) = random.choice(&mut self.channels) else {
            return;
        };
        if std::mem::take(&mut state.is_committing) {
            methods::put_without_fields(&mut self.out, channel, methods::TX_COMMIT_OK);
        }
        if let Some((&tag, &is_ack)) = random.choice(&state.unconfirmed) {
            let multiple = state.unconfirmed.range(..tag).all(|(_, it)| *it == is_ack);
            let first = if multiple { 0 } else { tag };
            state
                .unconfirmed
                .retain(|it, _| !(first..=tag).contains(it));
            let settle = Acknowledgement {
                tag,
                multiple,
                requeue: false,
            };
            match is_ack {
                true => settle.put_ack(&mut self.out, channel),
                false => settle.put_nack(&mut self.out, channel),
            }
        }
        if busy && state.is_consuming {
            let is_early = random.u8(..3) == 0;
            self.last_number += 1;
            state.delivered += 1;
            state
                .unacked
                .insert(state.delivered, (self.last_number, is_early));
            methods::put(&mut self.out, channel, methods::DELIVER, |out| {
                out.put_slice(b"\x01t");
                out.put_u64(state.delivered);
                out.put_slice(b"\0\x05later\x01k");
            });
            let (delay, bytes) = (is_early.then(|| Value::integer(1000)), random.usize(..9000));
            put_message(&mut self.out, channel, self.last_number, delay, bytes);
        }
    }

    pub fn read(&mut self, truth: &mut GroundTruth, client: &Client, random: &mut Rng) {
        while let Some(frame) = next_frame(&mut self.unread) {
            match (frame.channel, frame.kind) {
                (0, _) => match methods::read_id(&frame).unwrap().0 {
                    methods::CONNECTION_START_OK => {
                        put_tuning(&mut self.out, methods::CONNECTION_TUNE, 100)
                    }
                    methods::CONNECTION_TUNE_OK => {}
                    (class, method) => {
                        methods::put_without_fields(&mut self.out, 0, (class, method + 1))
                    }
                },
                (_, FrameKind::Method) => self.on_method(&frame, truth, client),
                _ => self.on_content(&frame, truth, random),
            }
        }
    }

    fn on_content(&mut self, frame: &Frame, truth: &mut GroundTruth, random: &mut Rng) {
        let state = self.channels.get_mut(&frame.channel).unwrap();
        let (is_refused, assembly) = state.incoming.as_mut().unwrap();
        let (is_refused, Some(content)) = (*is_refused, assembly.push(frame).unwrap()) else {
            return;
        };
        state.incoming = None;
        let headers = Properties::parse(&content.properties).unwrap().headers;
        assert!(
            headers.get("x-delay").is_none(),
            "a delayed message got through"
        );
        if is_refused && !state.is_closing {
            *state = BrokerChannel {
                is_closing: true,
                ..BrokerChannel::default()
            };
            let close = ReplyCode::AccessRefused.because("no");
            methods::put_close(&mut self.out, frame.channel, &close, methods::PUBLISH);
        } else if state.mode == Some(methods::CONFIRM_SELECT) {
            let is_ack = random.u8(..5) > 0;
            state.published += 1;
            state.unconfirmed.insert(state.published, is_ack);
            let outcome = if is_ack {
                &mut truth.enqueued
            } else {
                &mut truth.nacked
            };
            outcome.push(number(&content.body));
        }
    }

    fn on_method(&mut self, frame: &Frame, truth: &GroundTruth, client: &Client) {
        let (channel, id) = (frame.channel, methods::read_id(frame).unwrap().0);
        let mut reply = || methods::put_without_fields(&mut self.out, channel, (id.0, id.1 + 1));
        if id == methods::CHANNEL_OPEN {
            assert!(
                self.channels
                    .insert(channel, BrokerChannel::default())
                    .is_none()
            );
            return reply();
        }
        let state = self.channels.get_mut(&channel).expect("an open channel");
        assert!(
            state.incoming.is_none() && !state.is_committing,
            "{frame:?} out of turn"
        );
        match (id, Method::parse(frame.payload()).unwrap()) {
            (_, Method::Publish(it)) => {
                state.incoming = Some((it.routing_key == FORBIDDEN, ContentAssembler::default()))
            }
            (methods::CHANNEL_CLOSE, _) if state.is_closing => reply(),
            (methods::CHANNEL_CLOSE | methods::CHANNEL_CLOSE_OK, _) => {
                assert_eq!(state.is_closing, id == methods::CHANNEL_CLOSE_OK);
                (!state.is_closing).then(reply);
                self.channels.remove(&channel);
                return;
            }
            _ if state.is_closing => {}
            (_, Method::Ack(ack)) => {
                assert!(
                    state.unacked.contains_key(&ack.tag),
                    "an unknown tag: {ack:?}"
                );
                let first = if ack.multiple { 0 } else { ack.tag };
                state
                    .acked
                    .extend(state.unacked.extract_if(first..=ack.tag, |_, _| true));
            }
            (methods::CONFIRM_SELECT, _) => state.mode = Some(id),
            (methods::TX_SELECT, _) => {
                state.mode = Some(id);
                reply();
            }
            // A commit is answered later only if it has an ack from the client. The acks of early
            // messages are the gateway's own.
            (methods::TX_COMMIT, _) if state.acked.values().any(|(_, is_early)| !is_early) => {
                state.is_committing = true
            }
            (methods::TX_ROLLBACK, _) => {
                state.unacked.append(&mut state.acked);
                reply();
            }
            (methods::CONSUME, _) => {
                state.is_consuming = true;
                methods::put(&mut self.out, channel, methods::CONSUME_OK, |out| {
                    out.put_slice(b"\x01t")
                });
            }
            _ => reply(),
        }
        if state.mode != Some(methods::TX_SELECT) || id == methods::TX_COMMIT {
            for (number, is_early) in std::mem::take(&mut state.acked).into_values() {
                let kept = if is_early {
                    number
                } else {
                    client.copies[&number]
                };
                assert!(
                    truth.durable.contains(&kept),
                    "{number} is acked and not safe"
                );
                self.acked_early += usize::from(is_early);
            }
        }
    }
}
