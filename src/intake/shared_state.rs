//! Holds the state that the parts of one vhost's intake share, such as its queues and its health.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

use super::interpreter::Interpreter;
use super::late_redelivery::Redeliveries;
use super::queue_outages::QueueOutages;
use super::request_order::RequestOrder;
use crate::broker::{BrokerError, Connection};
use crate::context::Context;
use crate::names;
use crate::store::{Front, StoreError};
use crate::telemetry::Role;
use crate::vhosts::VhostState;

#[derive(Clone, Debug)]
pub struct Options {
    /// This is true if each vhost has the `x-delayed` exchange and queue.
    pub has_intake: bool,
    /// These exchanges have a front in every vhost that a flag names.
    pub fronts: Vec<String>,
}

pub struct VhostIntake {
    pub context: Arc<Context>,
    pub options: Arc<Options>,
    pub vhost: Arc<str>,
    pub outages: QueueOutages,
    /// This is the reader's own health, apart from outages of queues. It is `None` until the
    /// reader's first attempt has ended.
    reader_status: Mutex<Option<Result<(), String>>>,
}

impl VhostIntake {
    pub fn new(context: Arc<Context>, options: Arc<Options>, vhost: Arc<str>) -> Self {
        Self {
            context,
            options,
            vhost,
            outages: QueueOutages::default(),
            reader_status: Mutex::default(),
        }
    }

    /// Returns all queues that the reader consumes.
    pub fn consumed_queues(&self) -> BTreeSet<String> {
        let mut queues = self.ingress_queues();
        queues.extend(self.context.shim.queues(&self.vhost));
        queues.extend([names::EXPIRED, names::HELD].map(String::from));
        queues
    }

    pub fn working_queues(&self) -> BTreeSet<String> {
        let mut queues = self.consumed_queues();
        queues.retain(|queue| !self.outages.is_down(queue));
        queues
    }

    /// Returns the queues that the sidecar declares for publishers' messages.
    pub fn ingress_queues(&self) -> BTreeSet<String> {
        let stored = self
            .context
            .store
            .config()
            .settings_in::<Front>(&self.vhost);
        let mut queues = BTreeSet::from([names::RETRY.into()]);
        queues.extend(self.options.has_intake.then(|| names::INTAKE.into()));
        queues.extend(stored.iter().map(|(it, _)| names::front(&it.exchange)));
        if self.context.configured_vhosts.contains(&self.vhost) {
            queues.extend(self.options.fronts.iter().map(|it| names::front(it)));
        }
        queues
    }

    pub fn interpreter(&self, connection: &Connection) -> Interpreter {
        Interpreter {
            broker_version: connection
                .negotiated
                .broker_major_minor()
                .unwrap_or_default(),
            vhost: self.vhost.clone(),
            has_intake: self.options.has_intake,
            context: self.context.clone(),
            last_start_ms: None,
            order: RequestOrder::new(),
            redeliveries: Redeliveries::default(),
        }
    }

    pub fn set_down(&self, queue: &str, is_down: bool) {
        if self.outages.set(queue, is_down) {
            let vhost = &*self.vhost;
            match is_down {
                true => tracing::warn!(vhost, queue, "a queue has crashed or has no majority"),
                false => tracing::info!(vhost, queue, "a queue works again"),
            }
            self.update_readiness();
        }
    }

    pub fn set_reader_status(&self, status: Result<(), String>) {
        *self.reader_status.lock() = Some(status);
        self.update_readiness();
    }

    fn update_readiness(&self) {
        let status = match (self.reader_status.lock().clone(), self.outages.problem()) {
            (Some(Err(error)), Some(outage)) => Err(format!("{outage}. Also, {error}")),
            (_, Some(outage)) => Err(outage),
            (Some(status), None) => status,
            (None, None) => return,
        };
        let up = &self.context.metrics.intake_up;
        up.with_label_values(&[&*self.vhost])
            .set(status.is_ok().into());
        let state = match status {
            Ok(()) => VhostState::Ready,
            Err(_) => VhostState::Impaired,
        };
        self.context.vhost_states.set(&self.vhost, state);
        self.context
            .readiness
            .set(&self.vhost, Role::Intake, status);
    }
}

pub fn store_failed(error: StoreError) -> BrokerError {
    BrokerError::Lost(format!("the store failed: {error}"))
}
