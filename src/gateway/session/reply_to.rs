//! Finds the address that `amq.rabbitmq.reply-to` stands for on one of the client's channels.
//!
//! The broker generates an address for each reply consumer, and puts it into `reply_to` when a
//! request is published on that consumer's channel. A held request is released on another
//! connection, so it is stored with the address in place. To learn the address, the gateway
//! publishes an empty, mandatory and unroutable message on the client's channel, and reads the
//! return. The client sees neither that return nor its confirm.

use bytes::Bytes;

use super::channel::{Channel, ChannelMode};
use super::connection_state::ConnectionState;
use super::consumers::{DIRECT_REPLY_TO, ReplyAddress};
use super::control_channel::{ControlReply, ControlRequest};
use super::interrupt::{FrameResult, Interrupt};
use crate::amqp::methods::{self, ReplyCode};
use crate::amqp::{Frame, FrameKind, Malformed, Properties, Property, Publish};
use crate::amqp::{parse_content_header, put_header};
use crate::broker::DryRun;

/// The lookup is unroutable, because the broker lets nobody declare a queue that starts with
/// `amq.`.
const LOOKUP: Publish<'static> = Publish {
    exchange: b"",
    routing_key: b"amq.xdelay.reply-to",
    mandatory: true,
    immediate: false,
    ticket: 0,
};

impl Channel {
    pub fn await_reply_address(
        &mut self,
        connection: &mut ConnectionState,
    ) -> Result<Bytes, Interrupt> {
        self.look_up_reply_address(connection)?;
        let cause = match &self.consumers.reply_address {
            ReplyAddress::Found(found) => return found.clone().map_err(Interrupt::Refuse),
            // Every version of the broker uses this text for the error.
            ReplyAddress::NoConsumer => "fast reply consumer does not exist",
            _ => {
                "for a delayed request, consume from amq.rabbitmq.reply-to before the first publish or ack of the transaction"
            }
        };
        Err(Interrupt::precondition_failed(cause))
    }

    /// Makes the frame wait until the lookup is over, unless no lookup is needed or possible.
    pub fn look_up_reply_address(&mut self, connection: &mut ConnectionState) -> FrameResult {
        match (&self.consumers.reply_address, &self.mode) {
            (ReplyAddress::NoConsumer | ReplyAddress::Found(_), _) => return Ok(()),
            (ReplyAddress::Published | ReplyAddress::Returning, _) => {}
            // The return comes only at a commit, which would commit the client's work too.
            (_, ChannelMode::Transaction(it)) if it.has_forwarded_work => return Ok(()),
            (_, ChannelMode::Transaction(it)) if it.is_committing => {}
            (ReplyAddress::Unknown, _) => {
                let dry_run =
                    DryRun::new(LOOKUP.exchange, LOOKUP.routing_key, &Properties::default());
                connection.send_control_request(&ControlRequest::DryRun(vec![dry_run]));
                connection.control_channel.waiting_channel = Some(self.number);
            }
            (ReplyAddress::Permitted, _) => self.publish_lookup(connection.to_broker.tail()),
        }
        Err(Interrupt::Wait)
    }

    /// Takes the broker's answer to whether the client may publish the lookup.
    pub fn on_lookup_checked(&mut self, reply: ControlReply) {
        self.consumers.reply_address = match reply {
            Ok(()) => ReplyAddress::Permitted,
            Err(mut close) => {
                close.text += ": a delayed request with direct reply-to needs that right";
                ReplyAddress::Found(Err(close))
            }
        };
    }

    /// Consumes a broker's frame that belongs to the lookup's return, and returns true if it did.
    pub fn take_lookup_return(&mut self, frame: &Frame) -> Result<bool, Malformed> {
        let address = &mut self.consumers.reply_address;
        *address = match (&*address, frame.kind) {
            (ReplyAddress::Published, FrameKind::Method) if is_lookup_return(frame)? => {
                ReplyAddress::Returning
            }
            (ReplyAddress::Returning, FrameKind::Header) => {
                let properties = Properties::parse(parse_content_header(frame.payload())?.1)?;
                let found = properties.get(Property::ReplyTo);
                let found = found.filter(|it| *it != DIRECT_REPLY_TO);
                let missing =
                    || ReplyCode::PreconditionFailed.because("the broker gave no reply address");
                ReplyAddress::Found(found.map(Bytes::copy_from_slice).ok_or_else(missing))
            }
            _ => return Ok(false),
        };
        Ok(true)
    }

    fn publish_lookup(&mut self, out: &mut Vec<u8>) {
        let mut properties = Properties::default();
        properties.set(Property::ReplyTo, DIRECT_REPLY_TO);
        LOOKUP.put(out, self.number);
        put_header(out, self.number, &properties.encode(), 0);
        match &mut self.mode {
            ChannelMode::Plain => {}
            ChannelMode::Confirm(confirms) => confirms.skip(),
            ChannelMode::Transaction(transaction) => transaction.put_own_commit(out, self.number),
        }
        self.consumers.reply_address = ReplyAddress::Published;
    }
}

fn is_lookup_return(frame: &Frame) -> Result<bool, Malformed> {
    let (methods::RETURN, mut fields) = methods::read_id(frame)? else {
        return Ok(false);
    };
    let (_code, _text) = (fields.u16()?, fields.short_string()?);
    Ok(fields.short_string()? == LOOKUP.exchange && fields.short_string()? == LOOKUP.routing_key)
}
