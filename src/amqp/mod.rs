//! AMQP 0-9-1 as bytes.
//!
//! A message has to leave exactly as it came, even when a short string in it is not UTF-8 or its
//! tables nest deeply. Typed client libraries reject those, so everything that carries a message
//! is read here, lazily and without recursion. Other methods go through `amq-protocol`.

mod content;
mod frame;
mod limit;
mod method;
mod properties;
mod reader;
pub mod v1;
mod value;

pub use content::{Assembly, Content, body_room, content_header, header_fits};
pub use content::{put_body, put_content, put_header};
pub use frame::{Frame, FrameCodec, FrameKind, HEARTBEAT, OVERHEAD, PROTOCOL_HEADER, put_frame};
pub use limit::Limit;
pub use method::{Close, Delivery, Method, Publish, Settle, put_method};
pub use properties::{Properties, Property};
pub use reader::{Malformed, Reader};
pub use value::{Table, Value};

/// The most bytes in a short string: a name, a routing key or a property.
pub const SHORT_STRING_MAX: usize = 255;
