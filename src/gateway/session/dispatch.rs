//! Handing each frame to its channel, and acting on what comes of it.

use super::channel::{Channel, Life, OUT_OF_TURN};
use super::handshake::Phase;
use super::{BACKLOG_BYTES, Errand, Halt, Outcome, Session, Step};
use crate::amqp::{Frame, FrameCodec, FrameKind};
use crate::gateway::methods::{self, Change, Code};

impl Session {
    pub(super) fn read_broker(&mut self) {
        // The broker sends a header of any size, whatever was agreed.
        let frame_max = usize::MAX;
        while !self.from_broker.bytes.is_empty() || self.from_broker.head.is_some() {
            let frame = match self.from_broker.next(FrameCodec { frame_max }) {
                Ok(Some(frame)) => frame,
                Ok(None) => return,
                Err(error) => return self.give_up(Code::Internal.because(error)),
            };
            let step = match self.core.to_client.ready.len() < BACKLOG_BYTES {
                true => self.on_broker(&frame),
                false => Err(Halt::Wait),
            };
            match step {
                Ok(()) => {}
                Err(Halt::Abort(close)) => return self.give_up(close),
                Err(_) => return self.from_broker.head = Some(frame),
            }
        }
    }

    pub(super) fn read_client(&mut self) {
        while !self.on_errand && !self.ending.ignores_client {
            let frame = match self.from_client.next(self.core.codec()) {
                Ok(Some(frame)) => frame,
                Ok(None) => return,
                Err(error) => return self.abort(Code::Frame.because(error.0)),
            };
            let has_room = self.core.to_broker.len() < BACKLOG_BYTES && self.has_room_for_replies();
            let step = match has_room {
                true => self.on_client(&frame),
                false => Err(Halt::Wait),
            };
            match step {
                Ok(()) => self.core.block(false),
                Err(Halt::Refuse(close)) => self.conclude(&frame, Outcome::Refused(close)),
                Err(Halt::Abort(close)) => return self.abort(close),
                Err(Halt::Wait) => return self.from_client.head = Some(frame),
                Err(Halt::Errand(errand)) => self.start(*errand, frame),
            }
        }
    }

    fn start(&mut self, mut errand: Errand, frame: Frame) {
        let (core, unread) = (&mut self.core, &self.from_client.bytes);
        if let Errand::Vet(vetting) = &mut errand {
            core.rights
                .look_ahead(vetting, unread, core.codec(), &mut core.marks);
        }
        self.from_client.head = Some(frame);
        self.errand = Some(errand);
        self.on_errand = true;
    }

    /// Ends a frame of the client's that was not simply handled.
    pub(super) fn conclude(&mut self, frame: &Frame, outcome: Outcome) {
        let core = &mut self.core;
        core.block(false);
        let channel = self.channels.get_mut(&frame.channel);
        let Some(channel) = channel.filter(|it| it.life == Life::Open) else {
            return;
        };
        match (outcome, frame.kind, methods::split(frame)) {
            (Outcome::Refused(close), FrameKind::Method, Ok((id, _))) => {
                channel.refuse(close, id, core)
            }
            (Outcome::Refused(close), ..) => channel.refuse(close, methods::PUBLISH, core),
            (Outcome::Pass, ..) => {
                channel.pass(frame, core);
                channel.has_passed_change = true;
            }
            _ => {
                if let Ok((_, Some(reply))) = Change::parse(frame) {
                    (core.to_client).tell(|out| methods::put_bare(out, frame.channel, reply));
                }
            }
        }
    }

    fn on_client(&mut self, frame: &Frame) -> Step {
        let core = &mut self.core;
        let id = match frame.kind {
            FrameKind::Method => Some(methods::split(frame)?.0),
            _ => None,
        };
        match (frame.channel, id) {
            (0, Some(methods::CONNECTION_CLOSE | methods::CONNECTION_CLOSE_OK)) => {
                self.on_client_close(frame, id == Some(methods::CONNECTION_CLOSE));
            }
            _ if core.is_deaf => {}
            _ if core.spare.is_busy() => return Err(Halt::Wait),
            (0, None) if frame.kind == FrameKind::Heartbeat => core.to_broker.pass(frame),
            (0, Some(_)) if core.phase != Phase::Running => return core.greet_broker(frame),
            (0, Some(id)) => {
                if id == methods::UPDATE_SECRET {
                    core.rights = Default::default();
                }
                core.to_broker.pass(frame);
            }
            _ if core.phase == Phase::OpenOk => return Err(Halt::Wait),
            (number, _) if number == 0 || core.phase != Phase::Running => {
                return Err(OUT_OF_TURN.into());
            }
            (number, _) => match self.channels.get_mut(&number) {
                Some(channel) => {
                    channel.on_client(frame, core)?;
                    if channel.life == Life::Closed {
                        self.channels.remove(&number);
                    }
                }
                None => return self.on_unused_number(frame, id == Some(methods::OPEN)),
            },
        }
        Ok(())
    }

    /// The broker says what is wrong with any frame here but `channel.open`.
    fn on_unused_number(&mut self, frame: &Frame, is_open: bool) -> Step {
        let (core, number) = (&mut self.core, frame.channel);
        if is_open && self.channels.len() >= core.channel_max.into() {
            return Err(Halt::Abort(Code::NotAllowed.because(format_args!(
                "number of channels opened ({0}) has reached the negotiated channel_max ({0})",
                core.channel_max
            ))));
        }
        if number == core.spare.number {
            let is_free = |number| !self.channels.contains_key(&number);
            core.spare.renumber(is_free, core.to_broker.tail())?;
        }
        if is_open {
            let channel = Channel {
                number,
                ..Channel::default()
            };
            self.channels.insert(number, channel.into());
        }
        core.to_broker.pass(frame);
        Ok(())
    }

    fn on_broker(&mut self, frame: &Frame) -> Step {
        let core = &mut self.core;
        match (frame.channel, frame.kind) {
            (0, FrameKind::Method) => match methods::split(frame)?.0 {
                id @ (methods::CONNECTION_CLOSE | methods::CONNECTION_CLOSE_OK) => {
                    core.await_other_node(frame)?;
                    self.on_broker_close(frame, id == methods::CONNECTION_CLOSE);
                }
                id @ (methods::BLOCKED | methods::UNBLOCKED) => {
                    core.blocked_by_broker = id == methods::BLOCKED;
                    if !core.blocked_by_store {
                        core.to_client.pass(frame);
                    }
                }
                id => {
                    if (core.phase, id) == (Phase::OpenOk, methods::CONNECTION_OPEN_OK) {
                        self.errand = Some(Errand::ServeVhost(core.marks.vhost.clone()));
                        self.on_errand = true;
                    }
                    return core.greet_client(frame);
                }
            },
            (_, FrameKind::Method) if core.spare.owns(frame) => {
                let Some(reply) = core.spare.on_broker(frame, core.to_broker.tail())? else {
                    return Ok(());
                };
                match core.spare.asker.take().map(|it| self.channels.get_mut(&it)) {
                    Some(Some(channel)) => channel.on_lookup_checked(reply),
                    Some(None) => {}
                    None => self.reply = Some(reply),
                }
            }
            (number, _) => match self.channels.get_mut(&number) {
                Some(channel) => {
                    channel.on_broker(frame, core)?;
                    if channel.life == Life::Closed {
                        self.channels.remove(&number);
                    }
                }
                None => core.to_client.pass(frame),
            },
        }
        Ok(())
    }
}
