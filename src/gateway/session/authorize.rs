//! Checks that a publish is permitted before the session holds it. The functions in this file are
//! in the order in which they run.
//!
//! The broker never sees a held publish, and so cannot refuse it. The session therefore makes sure
//! that the broker would accept the publish from the client now, and from the sidecar later:
//!
//! 1. At the header frame, [`Channel::authorize`] looks for the publish in the permission cache.
//!    Most publishes are found there, and skip the other steps.
//! 2. On a miss, the header frame waits. [`Session::start_permission_check`] sends a dry run of the
//!    publish on the control channel, where the client's permissions apply. It adds the uncached
//!    publishes that are next in the input buffer, so that one round trip serves them all.
//! 3. The broker's reply reaches [`Session::on_dry_run_reply`], which starts the control task
//!    [`ControlTask::CheckRelease`]. That task makes a dry run as the sidecar's own user. It is the
//!    only step that needs the driver, because it uses another connection.
//! 4. The task's outcome reaches [`Session::on_release_allowed`], which fills the cache.
//! 5. The session handles the header frame again, like any frame that has waited, and now finds the
//!    publish in the cache. Starting afresh also picks up a change of the marks or of the store's
//!    health during the check.
//!
//! A refusal in step 2 or 3 reaches [`Session::on_permission_refused`]. The broker does not say
//! which publish it refuses, so the check restarts with fewer of the later publishes. A refusal of
//! the waiting publish alone closes the client's channel with the broker's error.

use std::time::Instant;

use itertools::Itertools;

use super::channel::{Channel, Fence};
use super::connection_state::ConnectionState;
use super::content::HeldPublish;
use super::control_channel::{ControlReply, ControlRequest};
use super::control_task::{ControlTask, TaskOutcome};
use super::interrupt::{FrameResult, Interrupt};
use super::permission_cache::PermissionCheck;
use super::state::Session;
use crate::amqp::{Close, Properties, Publish};
use crate::broker::DryRun;

impl Channel {
    pub fn authorize(
        &mut self,
        held: &HeldPublish,
        publish: Publish<'_>,
        properties: &Properties<'_>,
        body_bytes: usize,
        connection: &mut ConnectionState,
    ) -> FrameResult {
        let own = DryRun::new(publish.exchange, publish.routing_key, properties);
        // The reply to a cancel is published on the client's behalf, so it needs permission too.
        let reply = |queue| DryRun::new(b"", queue, &Properties::default());
        let dry_runs: &[DryRun] = match held.entry.reply_queue() {
            Some(queue) => &[own, reply(queue)],
            None => &[own],
        };
        if connection.permissions.allow(dry_runs, body_bytes) {
            return Ok(());
        }
        // A fence's reply waits behind the channel's deliveries, so it is not sent without need.
        if self.has_forwarded_change || self.fence == Fence::Sent {
            self.await_fence(connection)?;
        }
        Err(Interrupt::Authorize(Box::new(PermissionCheck {
            body_bytes,
            needed: dry_runs.to_vec(),
            ahead: Vec::new(),
        })))
    }
}

impl Session {
    pub(super) fn start_permission_check(&mut self, mut check: Box<PermissionCheck>) {
        let connection = &mut self.connection;
        let (unread, codec) = (&self.from_client.bytes, connection.codec());
        let (permissions, marks) = (&connection.permissions, &mut connection.marks);
        permissions.look_ahead(&mut check, unread, codec, marks);
        self.send_dry_runs(check);
    }

    fn send_dry_runs(&mut self, check: Box<PermissionCheck>) {
        let dry_runs = [&check.needed[..], &check.ahead].concat();
        let request = ControlRequest::DryRun(dry_runs);
        self.connection.send_control_request(&request);
        self.permission_check = Some(check);
    }

    pub(super) fn on_dry_run_reply(&mut self, reply: ControlReply) {
        if let Err(close) = reply {
            return self.on_permission_refused(close);
        }
        let Some(check) = &self.permission_check else {
            return;
        };
        // A second entry in `needed` is the reply to a cancel, which is not released to a target.
        let publishes = check.needed[..1].iter().chain(&check.ahead);
        let addresses = publishes.unique_by(|it| &it.exchange).filter_map(|it| {
            let target = self.connection.marks.target(&it.exchange)?;
            Some((target, it.routing_key.clone()))
        });
        let task = ControlTask::CheckRelease(addresses.collect(), check.body_bytes);
        self.start_task(task);
    }

    pub(super) fn on_release_allowed(&mut self, body_bytes: usize, now: Instant) {
        if let Some(mut check) = self.permission_check.take() {
            check.body_bytes = body_bytes;
            self.connection.permissions.insert(*check, now);
        }
    }

    pub(super) fn on_permission_refused(&mut self, close: Close) {
        match self.permission_check.take() {
            Some(mut check) if !check.ahead.is_empty() => {
                check.ahead.truncate(check.ahead.len() / 4);
                self.send_dry_runs(check);
            }
            _ => self.finish_waiting_frame(TaskOutcome::Refused(close)),
        }
    }
}
