//! Forwards the handshake, from `connection.start` to `connection.open-ok`.
//!
//! The gateway hides some login mechanisms, limits the frame size, and keeps one of the channels
//! that the broker allows for its control channel.

use bytes::BytesMut;

use super::buffers::InputBuffer;
use super::bunny;
use super::connection_state::{ConnectionState, HandshakePhase};
use super::interrupt::{FrameResult, Interrupt};
use super::login_restrictions::{self, Login};
use super::state::Session;
use crate::amqp::methods::{self, ConnectionStart, ReplyCode, Tuning};
use crate::amqp::{Frame, Method, Table, Value};
use crate::broker::is_node_specific;

/// The gateway offers this frame size when the broker sets no limit, or a higher one.
const FRAME_MAX: u32 = 4 << 20;

impl ConnectionState {
    pub(super) fn on_client_handshake(&mut self, frame: &Frame) -> FrameResult {
        let (id, mut fields) = methods::read_id(frame)?;
        match (self.phase, id) {
            (HandshakePhase::Tune | HandshakePhase::OpenOk, _) => return Err(Interrupt::Wait),
            (HandshakePhase::StartOk, methods::CONNECTION_START_OK) => {
                let client = Table::parse(fields.long_string()?).unwrap_or_default();
                self.supports_blocked = login_restrictions::supports_blocked(&client) == Some(true);
                self.is_bunny =
                    client.get("product").and_then(Value::as_str) == Some(bunny::PRODUCT);
                let (mechanism, response) = (fields.short_string()?, fields.long_string()?);
                self.login_policy
                    .check(mechanism, response)
                    .map_err(Interrupt::Abort)?;
                self.login = Some(Login {
                    mechanism: frame.share(mechanism),
                    response: frame.share(response),
                    requests: vec![frame.wire().to_vec()],
                });
                self.phase = HandshakePhase::Tune;
            }
            (HandshakePhase::TuneOk(offer), methods::CONNECTION_TUNE_OK) => {
                return self.on_tune_ok(offer, Tuning::parse(fields)?);
            }
            (HandshakePhase::Open, methods::CONNECTION_OPEN) => {
                self.marks.vhost = String::from_utf8_lossy(fields.short_string()?).into();
                if let Some(tune_ok) = self.login.as_mut().and_then(|it| it.requests.last_mut()) {
                    tune_ok.extend_from_slice(frame.wire());
                }
                self.phase = HandshakePhase::OpenOk;
            }
            _ => {
                let close =
                    ReplyCode::ChannelError.because("a method out of turn in the handshake");
                return Err(Interrupt::Abort(close));
            }
        }
        self.to_broker.forward(frame);
        Ok(())
    }

    pub(super) fn on_broker_handshake(&mut self, frame: &Frame) -> FrameResult {
        let (id, fields) = methods::read_id(frame)?;
        match (self.phase, id) {
            (_, methods::CONNECTION_START) => {
                let mut start = ConnectionStart::parse(fields)?;
                let offered = start.mechanisms.split(|&byte| byte == b' ');
                let allowed = offered.filter(|it| self.login_policy.allows_mechanism(it));
                let mechanisms = allowed.collect::<Vec<_>>().join(&b' ');
                start.mechanisms = &mechanisms;
                self.to_client.send(|out| start.put(out));
            }
            (HandshakePhase::Tune, methods::CONNECTION_TUNE) => {
                let mut offer = Tuning::parse(fields)?;
                offer.channel_max = match offer.channel_max {
                    // Zero stands for no limit, but each channel needs a number.
                    0 => u16::MAX - 1,
                    limit => limit - 1,
                };
                if offer.channel_max == 0 {
                    let cause = "the gateway needs a channel_max of 2 or more on the broker";
                    return Err(Interrupt::not_allowed(cause));
                }
                if !(1..=FRAME_MAX).contains(&offer.frame_max) {
                    offer.frame_max = FRAME_MAX;
                }
                self.to_client
                    .send(|out| offer.put(out, methods::CONNECTION_TUNE));
                self.phase = HandshakePhase::TuneOk(offer);
            }
            (HandshakePhase::OpenOk, methods::CONNECTION_OPEN_OK) => {
                (self.phase, self.login) = (HandshakePhase::Running, None);
                self.to_client.forward(frame);
            }
            _ => self.to_client.forward(frame),
        }
        Ok(())
    }

    /// Withholds the broker's close from the client while another node may still accept the login.
    pub(super) fn await_other_node(&mut self, close: &Frame) -> FrameResult {
        self.needs_other_node = self.login.is_some()
            && matches!(self.phase, HandshakePhase::Tune | HandshakePhase::OpenOk)
            && matches!(Method::parse(close.payload())?, Method::ConnectionClose(it) if is_node_specific(&it));
        Interrupt::wait_unless(!self.needs_other_node)
    }

    fn on_tune_ok(&mut self, offer: Tuning, mut answer: Tuning) -> FrameResult {
        if answer.frame_max > offer.frame_max {
            return Err(Interrupt::not_allowed(format_args!(
                "negotiated frame_max = {} is higher than the maximum allowed value ({})",
                answer.frame_max, offer.frame_max
            )));
        }
        if answer.frame_max == 0 {
            answer.frame_max = offer.frame_max;
        }
        if !(1..=offer.channel_max).contains(&answer.channel_max) {
            answer.channel_max = offer.channel_max;
        }
        self.channel_max = answer.channel_max;
        answer.channel_max += 1;
        self.frame_max = answer.frame_max as usize;
        self.heartbeat_seconds = answer.heartbeat;
        let mut tune_ok = Vec::new();
        answer.put(&mut tune_ok, methods::CONNECTION_TUNE_OK);
        self.to_broker.tail().extend_from_slice(&tune_ok);
        if let Some(login) = &mut self.login {
            login.requests.push(tune_ok);
        }
        self.phase = HandshakePhase::Open;
        Ok(())
    }
}

impl Session {
    /// Returns the login that the current node has refused, if another node may accept it.
    pub fn refused_login(&self) -> Option<&Login> {
        let login = self.connection.login.as_ref();
        login.filter(|_| self.connection.needs_other_node)
    }

    /// Takes another node's reply to the refused login, if there is one. Returns true if the
    /// session continues with that node. Otherwise the client gets the first node's refusal.
    pub fn on_other_node(&mut self, answer: Option<BytesMut>) -> bool {
        self.connection.login = None;
        let Some(bytes) = answer.filter(|_| !self.connection.is_broker_closing) else {
            return false;
        };
        self.from_broker = InputBuffer {
            bytes,
            ..InputBuffer::default()
        };
        true
    }
}
