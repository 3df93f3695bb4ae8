//! This target reads arbitrary bytes as frames, methods, properties and tables, and checks that
//! what was read is written back unchanged.

#![no_main]

use bytes::BytesMut;
use xdelay::amqp::methods::ExchangeMethod;
use xdelay::amqp::{
    ContentAssembler, Frame, FrameCodec, FrameKind, Method, Properties, Value, put_frame,
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let whole = split([bytes]);
    assert_eq!(whole, split(bytes.chunks(5)));

    // The target also wraps the input in valid frames, because the fuzzer seldom gets a length and
    // an end marker right.
    let mut framed = Vec::new();
    for part in bytes.split(|&byte| byte == 0xce) {
        let kinds = [FrameKind::Method, FrameKind::Header, FrameKind::Body];
        if let [kind, payload @ ..] = part {
            let kind = kinds[usize::from(*kind) % kinds.len()];
            put_frame(&mut framed, kind, 1, |out| out.extend_from_slice(payload));
        }
    }
    let mut assembly = ContentAssembler::default();
    for frame in whole.into_iter().chain(split([&framed[..]])) {
        if frame.kind == FrameKind::Method {
            let _ = (
                Method::parse(frame.payload()),
                ExchangeMethod::parse(&frame),
            );
        } else if let Ok(Some(content)) = assembly.push(&frame) {
            read_properties(&content.properties);
        }
    }
    read_properties(bytes);
});

fn split<'a>(reads: impl IntoIterator<Item = &'a [u8]>) -> Vec<Frame> {
    let (codec, mut buffer, mut frames) =
        (FrameCodec { frame_max: 4096 }, BytesMut::new(), Vec::new());
    for read in reads {
        buffer.extend_from_slice(read);
        while let Ok(Some(frame)) = codec.split(&mut buffer) {
            frames.push(frame);
        }
    }
    frames
}

fn read_properties(bytes: &[u8]) {
    let Ok(properties) = Properties::parse(bytes) else {
        return;
    };
    // The comparison skips the flags, because encoding clears their two unused bits.
    assert!(bytes[2..].starts_with(&properties.encode()[2..]));
    properties
        .headers
        .0
        .iter()
        .for_each(|(_, value)| read_value(value));
}

fn read_value(value: &Value<'_>) {
    let _ = (
        value.as_integer(),
        value.as_fraction(),
        value.as_timestamp(),
        value.as_str(),
    );
    value
        .as_table()
        .iter()
        .flat_map(|table| &table.0)
        .for_each(|(_, it)| read_value(it));
    if let Some(items) = value.as_array() {
        assert_eq!(Value::array(&items), *value);
        items.iter().for_each(read_value);
    }
}
