//! Runs the control channel, which the gateway keeps for itself on a client's connection.
//!
//! A request on it has the client's permissions, and a refusal closes none of the client's
//! channels. Its transaction is never committed, so nothing that is published on it is delivered.
//!
//! The broker limits how many channels are open, but not their numbers. So when the client uses the
//! control channel's number, the control channel closes and takes another number.

use super::interrupt::{FrameResult, Interrupt};
use crate::amqp::methods::{self, ExchangeMethod};
use crate::amqp::{Close, Frame, Malformed, put_content};
use crate::broker::DryRun;

#[derive(Clone, Debug)]
pub enum ControlRequest {
    Change(ExchangeMethod),
    /// The request asks whether the broker would accept all of these publishes.
    DryRun(Vec<DryRun>),
}

pub type ControlReply = Result<(), Close>;

/// The control channel carries one request at a time.
#[derive(Debug)]
pub struct ControlChannel {
    /// The client has no channel with this number.
    pub number: u16,
    /// This channel of the client's waits for the reply, to look up its reply address. Otherwise a
    /// reply is for a permission check or a control task.
    pub waiting_channel: Option<u16>,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Closed,
    Opening,
    Open,
    Closing,
}

impl Default for ControlChannel {
    fn default() -> Self {
        Self {
            number: u16::MAX,
            waiting_channel: None,
            state: State::Closed,
        }
    }
}

impl ControlChannel {
    pub fn send(&mut self, request: &ControlRequest, out: &mut Vec<u8>, frame_max: usize) {
        if self.state == State::Closed {
            self.state = State::Opening;
            methods::put(out, self.number, methods::CHANNEL_OPEN, |out| out.push(0));
            methods::put_without_fields(out, self.number, methods::TX_SELECT);
        }
        match request {
            ControlRequest::Change(change) => change.put(out, self.number),
            ControlRequest::DryRun(dry_runs) => {
                for dry_run in dry_runs {
                    dry_run.dry_run_method().put(out, self.number);
                    put_content(out, self.number, &dry_run.properties, b"", frame_max);
                }
                methods::put_without_fields(out, self.number, methods::TX_ROLLBACK);
            }
        }
    }

    /// Returns true if the client's input has to wait for the broker's reply on this channel.
    pub fn is_busy(&self) -> bool {
        self.waiting_channel.is_some() || self.state == State::Closing
    }

    /// Closes the channel, waits until it is closed, and then takes a number that `is_free`.
    pub fn renumber(&mut self, is_free: impl Fn(u16) -> bool, out: &mut Vec<u8>) -> FrameResult {
        if self.state != State::Closed {
            self.state = State::Closing;
            methods::put_normal_close(out, self.number);
            return Err(Interrupt::Wait);
        }
        let mut others = (1..=u16::MAX).rev().filter(|&it| it != self.number);
        let none_free = || Interrupt::not_allowed("no channel number is free");
        self.number = others.find(|&it| is_free(it)).ok_or_else(none_free)?;
        Ok(())
    }

    /// Returns true if a method from the broker is for this channel. A method that arrives before
    /// `channel.open-ok` is for the client's channel that had the number earlier.
    pub fn owns(&self, frame: &Frame) -> bool {
        frame.channel == self.number
            && match self.state {
                State::Closed => false,
                State::Opening => {
                    matches!(methods::read_id(frame), Ok((methods::CHANNEL_OPEN_OK, _)))
                }
                State::Open | State::Closing => true,
            }
    }

    pub fn on_broker(
        &mut self,
        frame: &Frame,
        out: &mut Vec<u8>,
    ) -> Result<Option<ControlReply>, Malformed> {
        match methods::read_id(frame)? {
            (methods::CHANNEL_OPEN_OK, _) => self.state = State::Open,
            (methods::TX_SELECT_OK, _) => {}
            (methods::CHANNEL_CLOSE_OK, _) => self.state = State::Closed,
            (methods::CHANNEL_CLOSE, fields) => {
                methods::put_without_fields(out, self.number, methods::CHANNEL_CLOSE_OK);
                if self.state != State::Closing {
                    self.state = State::Closed;
                    return Ok(Some(Err(methods::read_close(fields)?)));
                }
            }
            _ => return Ok(Some(Ok(()))),
        }
        Ok(None)
    }
}
