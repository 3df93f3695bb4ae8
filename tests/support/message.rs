//! This file builds the messages that tests publish.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::INTAKE;

#[derive(Clone, Debug)]
pub struct Message {
    pub exchange: String,
    pub routing_key: String,
    pub mandatory: bool,
    pub properties: BasicProperties,
    pub body: Vec<u8>,
}

impl Message {
    /// Returns a persistent, mandatory, empty message for the intake.
    pub fn to(routing_key: &str) -> Self {
        Self {
            exchange: INTAKE.into(),
            routing_key: routing_key.into(),
            mandatory: true,
            properties: BasicProperties::default().with_delivery_mode(2),
            body: Vec::new(),
        }
    }

    /// Publishes to this exchange in place of the intake.
    pub fn through(mut self, exchange: &str) -> Self {
        self.exchange = exchange.into();
        self
    }

    /// Sets `x-delay-exchange`.
    pub fn target(self, exchange: &str) -> Self {
        self.header("x-delay-exchange", text(exchange))
    }

    /// Sets `x-delay`.
    pub fn delay(self, milliseconds: i64) -> Self {
        self.header("x-delay", milliseconds)
    }

    /// Sets `x-delay-until`.
    pub fn until(self, unix_milliseconds: i64) -> Self {
        self.header("x-delay-until", unix_milliseconds)
    }

    pub fn header(self, name: &str, value: impl Into<AMQPValue>) -> Self {
        let mut headers = self.properties.headers().clone().unwrap_or_default();
        headers.insert(name.into(), value.into());
        self.with(|properties| properties.with_headers(headers))
    }

    pub fn with(mut self, change: impl FnOnce(BasicProperties) -> BasicProperties) -> Self {
        self.properties = change(self.properties);
        self
    }

    pub fn body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        self
    }

    /// Sets a body that `Arrival::number` reads back.
    pub fn number(self, number: usize) -> Self {
        self.body(number.to_string())
    }
}

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

pub fn table<'a>(fields: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in fields {
        table.insert(name.into(), value);
    }
    table
}
