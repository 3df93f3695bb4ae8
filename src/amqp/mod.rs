//! This module reads and writes AMQP frames, methods, properties and tables as bytes.
//!
//! A message has to leave exactly as it came, even when a short string in it is not UTF-8 or its
//! tables nest deeply. Typed client libraries reject such messages, so this module reads lazily and
//! without recursion. Everything here is AMQP 0-9-1, except for [`v1`].

mod broker_limit;
mod content;
mod field_table;
mod frame;
mod from_json;
pub mod methods;
mod primitives;
mod properties;
pub mod v1;

pub use broker_limit::BrokerLimit;
pub use content::{
    Content, ContentAssembler, body_frame_capacity, header_fits, parse_content_header,
};
pub use content::{put_body, put_content, put_header};
pub use field_table::{Table, Value};
pub use frame::{
    FRAME_OVERHEAD, Frame, FrameCodec, FrameKind, HEARTBEAT, PROTOCOL_HEADER, put_frame,
};
pub use methods::{Acknowledgement, Close, Delivery, Method, Publish};
pub use primitives::{Malformed, Reader, SHORT_STRING_MAX};
pub use properties::{Properties, Property};
