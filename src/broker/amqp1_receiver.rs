//! This file takes messages from a queue over AMQP 1.0, as bytes.
//!
//! A receiver gets messages only when it asks for them, and holds them until it settles them or
//! detaches.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::BrokerError;
use super::amqp1_session::{Amqp1Session, WINDOW};
use crate::amqp::v1::Field::{Bool, List, Null, Text, Uint};
use crate::amqp::v1::kind;

const HANDLE: u32 = 0;

pub struct Amqp1Receiver<'a> {
    session: &'a mut Amqp1Session,
    delivery_count: u32,
}

impl<'a> Amqp1Receiver<'a> {
    /// Attaches to `queue`. A quorum queue allows this only once a majority of its members has
    /// recorded the receiver.
    pub async fn attach(session: &'a mut Amqp1Session, queue: &str) -> Result<Self, BrokerError> {
        let address = format!("/queues/{}", utf8_percent_encode(queue, NON_ALPHANUMERIC));
        let source = [Text(&address)];
        let (name, role, source) = (Text("xdelay"), Bool(true), List(kind::SOURCE, &source));
        let target = List(kind::TARGET, &[]);
        let attach = [name, Uint(HANDLE), role, Null, Null, source, target];
        session.send(kind::ATTACH, &attach, b"").await?;
        let answer = session.expect(kind::ATTACH).await?;
        if answer.field(5).is_null() {
            // A null source means a refusal, and the detach that follows gives the reason.
            session.expect(kind::DETACH).await?;
            return Err(BrokerError::Lost(format!(
                "the broker refuses to read {queue}"
            )));
        }
        Ok(Self {
            delivery_count: answer.field(9).number(),
            session,
        })
    }

    /// Calls `each` with the delivery id and the bytes of the queue's first messages, up to
    /// `count`. By the time this returns, the queue has also acted on every earlier settlement.
    pub async fn take(
        &mut self,
        count: u32,
        mut each: impl FnMut(u32, Vec<u8>),
    ) -> Result<(), BrokerError> {
        let next_incoming = Uint(self.session.next_incoming);
        let session = [next_incoming, Uint(WINDOW), Uint(0), Uint(WINDOW)];
        let (delivered, drain) = (Uint(self.delivery_count), Bool(true));
        let link = [Uint(HANDLE), delivered, Uint(count), Null, drain];
        let flow = [&session[..], &link].concat();
        self.session.send(kind::FLOW, &flow, b"").await?;
        let mut partial: Option<(u32, Vec<u8>)> = None;
        loop {
            let next = self.session.next().await?;
            match next.kind() {
                kind::TRANSFER => {
                    let first = || (next.field(1).number(), Vec::new());
                    let (id, mut bytes) = partial.take().unwrap_or_else(first);
                    bytes.extend_from_slice(next.payload());
                    match next.field(5).is_true() {
                        true => partial = Some((id, bytes)),
                        false => each(id, bytes),
                    }
                }
                kind::FLOW if next.field(8).is_true() => {
                    self.delivery_count = next.field(5).number();
                    return Ok(());
                }
                _ => {}
            }
        }
    }

    /// Removes a message from the queue.
    pub async fn accept(&mut self, id: u32) -> Result<(), BrokerError> {
        self.settle(&[id], kind::ACCEPTED).await
    }

    /// Gives messages back to the queue, in the order of `ids`.
    pub async fn release(&mut self, ids: &[u32]) -> Result<(), BrokerError> {
        self.settle(ids, kind::RELEASED).await
    }

    /// Settles the deliveries with `outcome`, and returns once the queue has acted on that.
    async fn settle(&mut self, ids: &[u32], outcome: u8) -> Result<(), BrokerError> {
        for run in ids.chunk_by(|one, next| one.wrapping_add(1) == *next) {
            let (first, last) = (Uint(run[0]), Uint(run[run.len() - 1]));
            let disposition = [Bool(true), first, last, Bool(true), List(outcome, &[])];
            self.session
                .send(kind::DISPOSITION, &disposition, b"")
                .await?;
        }
        self.take(0, |_, _| {}).await
    }

    /// Detaches from the queue. The messages that the receiver holds go back, in the order in which
    /// they were last taken.
    pub async fn detach(self) -> Result<(), BrokerError> {
        let detach = [Uint(HANDLE), Bool(true)];
        self.session.send(kind::DETACH, &detach, b"").await?;
        self.session.expect(kind::DETACH).await.map(drop)
    }
}
