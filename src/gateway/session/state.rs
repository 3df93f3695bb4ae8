//! Defines the state of a session, and pauses and resumes the client's input for control tasks.

use foldhash::HashMap;

use super::buffers::InputBuffer;
use super::channel::{Channel, ChannelState};
use super::connection_state::{ConnectionState, Limits, Now};
use super::control_channel::ControlReply;
use super::control_task::{ControlTask, TaskOutcome};
use super::login_restrictions::LoginPolicy;
use super::permission_cache::PermissionCheck;
use crate::amqp::methods::{self, ExchangeMethod};
use crate::amqp::{Frame, FrameKind};
use crate::gateway::mark_cache::MarkCache;

pub struct Session {
    pub from_client: InputBuffer,
    pub from_broker: InputBuffer,
    pub(super) connection: ConnectionState,
    /// The channels are boxed because a map allocates four entries, and most clients use one.
    pub(super) channels: HashMap<u16, Box<Channel>>,
    pub(super) next_task: Option<ControlTask>,
    pub(super) awaits_task: bool,
    /// While this check runs, the client's waiting frame is the header of the publish to authorize.
    pub(super) permission_check: Option<Box<PermissionCheck>>,
    pub(super) control_reply: Option<ControlReply>,
    pub(super) shutdown: Shutdown,
}

#[derive(Debug, Default)]
pub struct Shutdown {
    /// The client's input is dropped unparsed, because it may no longer consist of frames.
    pub ignores_client: bool,
    /// The gateway has sent `connection.close` to the client, which has not replied.
    pub awaits_client: bool,
    /// The gateway has sent its own `connection.close` to the broker.
    pub sent_close_to_broker: bool,
    pub broker_is_done: bool,
    /// The client has sent `connection.close` and has been given the reply.
    pub closed_by_client: bool,
    /// No output reaches the client any more, though its publishes may still wait for the store.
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

    /// Asserts what is true after every [`Self::advance`], whatever the peers have sent.
    pub(super) fn check_invariants(&self) {
        let (connection, channels) = (&self.connection, &self.channels);
        let (mut buffered, mut uncommitted) = (0, 0);
        for channel in channels.values() {
            channel.check_invariants(connection);
            buffered += channel.buffered_bytes;
            uncommitted += channel.uncommitted_bytes;
        }
        debug_assert_eq!(connection.buffered_bytes, buffered);
        debug_assert_eq!(connection.uncommitted_bytes, uncommitted);
        debug_assert!(channels.len() <= connection.channel_max.into());
        debug_assert!(!channels.contains_key(&connection.control_channel.number));
        let waiting = self.from_client.waiting_frame.as_ref().map(|it| it.kind);
        debug_assert!(
            self.permission_check.is_none() || waiting == Some(FrameKind::Header),
            "a permission check has lost its publish"
        );
        connection.to_broker.check_invariants(&connection.commits);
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

    /// Finishes the frame that waited for a control task or a permission check. The cached marks
    /// are dropped, because the outcome may mean that an exchange has changed.
    pub(super) fn finish_waiting_frame(&mut self, outcome: TaskOutcome) {
        self.connection.marks.clear();
        if let Some(frame) = self.from_client.waiting_frame.take() {
            self.finish_frame(&frame, outcome);
        }
    }

    /// Refuses, forwards or answers a client's frame, as `outcome` says.
    pub(super) fn finish_frame(&mut self, frame: &Frame, outcome: TaskOutcome) {
        let connection = &mut self.connection;
        connection.set_blocked(false);
        let channel = self.channels.get_mut(&frame.channel);
        let Some(channel) = channel.filter(|it| it.state == ChannelState::Open) else {
            return;
        };
        match outcome {
            TaskOutcome::Refused(close) => {
                let id = match (frame.kind, methods::read_id(frame)) {
                    (FrameKind::Method, Ok((id, _))) => id,
                    _ => methods::PUBLISH,
                };
                channel.refuse(close, id, connection);
            }
            TaskOutcome::Forward => {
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
