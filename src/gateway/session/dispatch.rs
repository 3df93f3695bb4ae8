//! Passes each frame to its handler, and acts on the handler's [`Interrupt`].

use super::buffers::BUFFER_BYTES_MAX;
use super::channel::{Channel, ChannelState};
use super::connection_state::HandshakePhase;
use super::control_task::{ControlTask, TaskOutcome};
use super::interrupt::{FrameResult, Interrupt};
use super::state::Session;
use crate::amqp::methods::{self, ReplyCode};
use crate::amqp::{Frame, FrameCodec, FrameKind};

impl Session {
    pub(super) fn handle_broker_input(&mut self) {
        // The broker sends a header frame of any size, whatever frame size was negotiated.
        let frame_max = usize::MAX;
        while !self.from_broker.bytes.is_empty() || self.from_broker.waiting_frame.is_some() {
            let frame = match self.from_broker.next(FrameCodec { frame_max }) {
                Ok(Some(frame)) => frame,
                Ok(None) => return,
                Err(error) => return self.fail(ReplyCode::InternalError.because(error)),
            };
            let result = match self.connection.to_client.ready.len() < BUFFER_BYTES_MAX {
                true => self.on_broker(&frame),
                false => Err(Interrupt::Wait),
            };
            match result {
                Ok(()) => {}
                Err(Interrupt::Abort(close)) => return self.fail(close),
                Err(_) => return self.from_broker.waiting_frame = Some(frame),
            }
        }
    }

    pub(super) fn handle_client_input(&mut self) {
        while !self.is_client_paused() && !self.shutdown.ignores_client {
            let frame = match self.from_client.next(self.connection.codec()) {
                Ok(Some(frame)) => frame,
                Ok(None) => return,
                Err(error) => return self.abort(ReplyCode::FrameError.because(error.0)),
            };
            let has_capacity =
                self.connection.to_broker.len() < BUFFER_BYTES_MAX && self.can_buffer_replies();
            let result = match has_capacity {
                true => self.on_client(&frame),
                false => Err(Interrupt::Wait),
            };
            match result {
                Ok(()) => self.connection.set_blocked(false),
                Err(Interrupt::Refuse(close)) => {
                    self.finish_frame(&frame, TaskOutcome::Refused(close))
                }
                Err(Interrupt::Abort(close)) => return self.abort(close),
                Err(Interrupt::Wait) => return self.from_client.waiting_frame = Some(frame),
                Err(Interrupt::RunTask(task)) => {
                    self.from_client.waiting_frame = Some(frame);
                    self.start_task(*task);
                }
                Err(Interrupt::Authorize(check)) => {
                    self.from_client.waiting_frame = Some(frame);
                    self.start_permission_check(check);
                }
            }
        }
    }

    fn on_client(&mut self, frame: &Frame) -> FrameResult {
        let connection = &mut self.connection;
        let id = match frame.kind {
            FrameKind::Method => Some(methods::read_id(frame)?.0),
            _ => None,
        };
        match (frame.channel, id) {
            (0, Some(methods::CONNECTION_CLOSE | methods::CONNECTION_CLOSE_OK)) => {
                self.on_client_close(frame, id == Some(methods::CONNECTION_CLOSE));
            }
            _ if connection.discards_input => {}
            _ if connection.control_channel.is_busy() => return Err(Interrupt::Wait),
            (0, None) if frame.kind == FrameKind::Heartbeat => connection.to_broker.forward(frame),
            (0, Some(_)) if connection.phase != HandshakePhase::Running => {
                return connection.on_client_handshake(frame);
            }
            (0, Some(id)) => {
                if id == methods::UPDATE_SECRET {
                    connection.permissions = Default::default();
                }
                connection.to_broker.forward(frame);
            }
            _ if connection.phase == HandshakePhase::OpenOk => return Err(Interrupt::Wait),
            (number, _) if number == 0 || connection.phase != HandshakePhase::Running => {
                return Err(Interrupt::out_of_order());
            }
            (number, _) => match self.channels.get_mut(&number) {
                Some(channel) => {
                    channel.on_client(frame, connection)?;
                    if channel.state == ChannelState::Closed {
                        self.channels.remove(&number);
                    }
                }
                None => return self.on_unopened_channel(frame, id == Some(methods::CHANNEL_OPEN)),
            },
        }
        Ok(())
    }

    /// Forwards a frame for a channel that is not open, and creates the channel if the frame is
    /// `channel.open`. The broker reports the error for any other frame.
    fn on_unopened_channel(&mut self, frame: &Frame, is_open: bool) -> FrameResult {
        let (connection, number) = (&mut self.connection, frame.channel);
        if is_open && self.channels.len() >= connection.channel_max.into() {
            return Err(Interrupt::not_allowed(format_args!(
                "number of channels opened ({0}) has reached the negotiated channel_max ({0})",
                connection.channel_max
            )));
        }
        if number == connection.control_channel.number {
            let is_free = |number| !self.channels.contains_key(&number);
            connection
                .control_channel
                .renumber(is_free, connection.to_broker.tail())?;
        }
        if is_open {
            let channel = Channel {
                number,
                ..Channel::default()
            };
            self.channels.insert(number, channel.into());
        }
        connection.to_broker.forward(frame);
        Ok(())
    }

    fn on_broker(&mut self, frame: &Frame) -> FrameResult {
        let connection = &mut self.connection;
        match (frame.channel, frame.kind) {
            (0, FrameKind::Method) => match methods::read_id(frame)?.0 {
                id @ (methods::CONNECTION_CLOSE | methods::CONNECTION_CLOSE_OK) => {
                    connection.await_other_node(frame)?;
                    self.on_broker_close(frame, id == methods::CONNECTION_CLOSE);
                }
                id @ (methods::CONNECTION_BLOCKED | methods::CONNECTION_UNBLOCKED) => {
                    connection.blocked_by_broker = id == methods::CONNECTION_BLOCKED;
                    if !connection.blocked_by_store {
                        connection.to_client.forward(frame);
                    }
                }
                id => {
                    if (connection.phase, id)
                        == (HandshakePhase::OpenOk, methods::CONNECTION_OPEN_OK)
                    {
                        let vhost = connection.marks.vhost.clone();
                        self.start_task(ControlTask::ServeVhost(vhost));
                    }
                    return self.connection.on_broker_handshake(frame);
                }
            },
            (_, FrameKind::Method) if connection.control_channel.owns(frame) => {
                let control = &mut connection.control_channel;
                let Some(reply) = control.on_broker(frame, connection.to_broker.tail())? else {
                    return Ok(());
                };
                match control.waiting_channel.take() {
                    Some(number) => {
                        if let Some(channel) = self.channels.get_mut(&number) {
                            channel.on_lookup_checked(reply);
                        }
                    }
                    None if self.permission_check.is_some() && !self.awaits_task => {
                        self.on_dry_run_reply(reply)
                    }
                    None => self.control_reply = Some(reply),
                }
            }
            (number, _) => match self.channels.get_mut(&number) {
                Some(channel) => {
                    channel.on_broker(frame, connection)?;
                    if channel.state == ChannelState::Closed {
                        self.channels.remove(&number);
                    }
                }
                None => connection.to_client.forward(frame),
            },
        }
        Ok(())
    }
}
