//! Defines the state of a session, and how a frame of the client's starts and stops waiting for a
//! control task.

use foldhash::HashMap;

use super::buffers::InputBuffer;
use super::channel::{Channel, ChannelState};
use super::connection::{ConnectionState, Limits, Now};
use super::control_channel::{ControlReply, ControlRequest};
use super::control_task::{ControlTask, TaskOutcome};
use super::login::LoginPolicy;
use super::permissions::PermissionCheck;
use crate::amqp::methods::{self, ExchangeMethod};
use crate::amqp::{Frame, FrameKind};
use crate::gateway::mark_cache::MarkCache;

pub struct Session {
    pub from_client: InputBuffer,
    pub from_broker: InputBuffer,
    pub(super) connection: ConnectionState,
    /// A map has room for at least four entries, and most connections have one channel.
    pub(super) channels: HashMap<u16, Box<Channel>>,
    pub(super) next_task: Option<ControlTask>,
    pub(super) awaits_task: bool,
    /// The client's waiting frame is the header of a publish that this check has to allow.
    pub(super) permission_check: Option<Box<PermissionCheck>>,
    pub(super) control_reply: Option<ControlReply>,
    pub(super) shutdown: Shutdown,
}

#[derive(Debug, Default)]
pub struct Shutdown {
    /// What the client sends may not even be frames any more.
    pub ignores_client: bool,
    /// The gateway has closed the connection, and the client has not answered.
    pub awaits_client: bool,
    /// The broker's answer to a close is for the gateway.
    pub sent_close_to_broker: bool,
    pub broker_is_done: bool,
    /// The client has sent a close, and got the answer.
    pub closed_by_client: bool,
    /// Nothing reaches the client any more, though what it sent may still wait for the store.
    pub client_is_lost: bool,
}

impl Session {
    pub fn new(limits: Limits, login_policy: LoginPolicy, marks: MarkCache, now: Now) -> Self {
        Self {
            from_client: InputBuffer::default(),
            from_broker: InputBuffer::default(),
            connection: ConnectionState::new(limits, login_policy, marks, now),
            channels: HashMap::default(),
            next_task: None,
            awaits_task: false,
            permission_check: None,
            control_reply: None,
            shutdown: Shutdown::default(),
        }
    }

    /// Asks the broker on an errand's behalf. The answer comes from [`Self::take_control_reply`].
    pub fn send_control_request(&mut self, request: &ControlRequest) {
        let connection = &mut self.connection;
        connection
            .control_channel
            .send(request, connection.to_broker.tail(), connection.frame_max);
    }

    /// Returns true while the client's frames wait for a control task or a permission check.
    pub(super) fn is_client_paused(&self) -> bool {
        self.awaits_task || self.permission_check.is_some()
    }

    pub(super) fn start_task(&mut self, task: ControlTask) {
        (self.next_task, self.awaits_task) = (Some(task), true);
    }

    /// Stops waiting for a control task or a permission check, whose result is then ignored.
    pub(super) fn drop_task_and_check(&mut self) {
        (self.next_task, self.awaits_task) = (None, false);
        self.permission_check = None;
    }

    /// Finishes the frame that waited for a control task or a permission check. The cached marks are
    /// dropped, because the outcome may mean that an exchange has changed.
    pub(super) fn finish_waiting_frame(&mut self, outcome: TaskOutcome) {
        self.connection.marks.clear();
        if let Some(frame) = self.from_client.waiting_frame.take() {
            self.finish_frame(&frame, outcome);
        }
    }

    /// Ends a frame of the client's that was not simply handled.
    pub(super) fn finish_frame(&mut self, frame: &Frame, outcome: TaskOutcome) {
        let connection = &mut self.connection;
        connection.set_blocked(false);
        let channel = self.channels.get_mut(&frame.channel);
        let Some(channel) = channel.filter(|it| it.state == ChannelState::Open) else {
            return;
        };
        match (outcome, frame.kind, methods::read_id(frame)) {
            (TaskOutcome::Refused(close), FrameKind::Method, Ok((id, _))) => {
                channel.refuse(close, id, connection)
            }
            (TaskOutcome::Refused(close), ..) => {
                channel.refuse(close, methods::PUBLISH, connection)
            }
            (TaskOutcome::Forward, ..) => {
                channel.forward(frame.wire(), connection);
                channel.has_forwarded_change = true;
            }
            _ => {
                if let Ok((_, Some(reply))) = ExchangeMethod::parse(frame) {
                    connection.to_client.send_method(frame.channel, reply);
                }
            }
        }
    }
}
