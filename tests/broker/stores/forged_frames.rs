//! This test publishes forged journal frames, made from the journal's layout and all that the
//! sidecar shows.

use crate::support::*;

/// The forger tries this many generations of the journal, and this many offsets of its body there.
const GENERATIONS: u64 = 8;
const BODY_OFFSETS: u64 = 2_000;

/// Returns an empty frame for each guess, behind padding for the commits that overwrite the file's
/// start.
fn forged_frames(store_id: u64) -> Vec<u8> {
    let mut body = vec![0; 16 << 10];
    for (generation, start) in itertools::iproduct!(0..GENERATIONS, 0..BODY_OFFSETS) {
        let offset = start + body.len() as u64;
        let fields = [offset, store_id ^ generation, 0].map(u64::to_be_bytes);
        body.extend(fields[1..].as_flattened());
        body.extend(crc32fast::hash(fields.as_flattened()).to_be_bytes());
    }
    body
}

#[tokio::test]
async fn a_body_cannot_pass_for_a_frame_of_the_journal() {
    let mut rig = Rig::local(&[]).await;
    rig.client.send(Message::to("q")).await;
    let arrival = rig.inbox.next().await;
    let store_id = u64::from_str_radix(&arrival.header_text("x-delayed-receipt")[..16], 16);
    let forged = Message::to("q").body(forged_frames(store_id.unwrap()));
    rig.schedule([forged.delay(HOUR_MS)]).await;
    // Each export turns to the other file, so the body is left beyond the last frame of its own.
    for _ in 0..2 {
        rig.sidecar.ask(&["export"]).await;
    }
    rig.sidecar.restart().await;
    assert_eq!(rig.sidecar.pending("").await.len(), 1);
}
