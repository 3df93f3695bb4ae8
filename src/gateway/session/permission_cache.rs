//! Caches the publishes that have recently passed the permission check of `authorize.rs`.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use itertools::Itertools;

use crate::amqp::{FrameCodec, FrameKind, Method, Properties, header_fits, parse_content_header};
use crate::broker::{DryRun, PermissionCache};
use crate::gateway::mark_cache::MarkCache;

const PERMISSION_CACHE_TTL: Duration = Duration::from_secs(2);
/// This TTL applies while the client reads slowly, because the reply to a dry run would wait behind
/// its deliveries. The broker's own channels cache a permission for as long.
const CONGESTED_CACHE_TTL: Duration = Duration::from_secs(60);
/// A dry run's `CC` header may fill a frame, so the cache is limited in bytes and not in entries.
const CACHE_BYTES_MAX: usize = 2 << 20;
const LOOK_AHEAD_BYTES: usize = 256 << 10;

/// A permission check has the dry runs that must succeed before a publish is held.
#[derive(Clone, Debug)]
pub struct PermissionCheck {
    pub body_bytes: usize,
    pub needed: Vec<DryRun>,
    /// These dry runs are for later publishes, so that one round trip serves them all.
    pub ahead: Vec<DryRun>,
}

#[derive(Debug, Default)]
pub struct Permissions {
    cache: PermissionCache<DryRun, (), CACHE_BYTES_MAX>,
    /// The sidecar is known to be able to release a body of up to this size.
    largest_body: usize,
}

impl Permissions {
    pub fn allow(&self, dry_runs: &[DryRun], body_bytes: usize) -> bool {
        body_bytes <= self.largest_body && dry_runs.iter().all(|it| self.cache.contains(it))
    }

    pub fn insert(&mut self, check: PermissionCheck, now: Instant) {
        if self.cache.refresh(now, PERMISSION_CACHE_TTL) {
            self.largest_body = 0;
        }
        for dry_run in check.needed.into_iter().chain(check.ahead) {
            let address = dry_run.exchange.len() + dry_run.routing_key.len();
            let bytes = size_of::<DryRun>() + address + dry_run.properties.len();
            self.cache.insert(dry_run, (), bytes);
        }
        self.largest_body = check.body_bytes.max(self.largest_body);
    }

    pub fn has_answers(&self) -> bool {
        !self.cache.is_empty()
    }

    pub fn expire(&mut self, now: Instant, is_congested: bool) {
        let ttl = match is_congested {
            true => CONGESTED_CACHE_TTL,
            false => PERMISSION_CACHE_TTL,
        };
        self.cache.expire(now, ttl);
    }

    /// Fills `check.ahead` with the uncached publishes to delayed exchanges that are in `unread`.
    pub fn look_ahead(
        &self,
        check: &mut PermissionCheck,
        unread: &[u8],
        codec: FrameCodec,
        marks: &mut MarkCache,
    ) {
        let mut unread = BytesMut::from(&unread[..unread.len().min(LOOK_AHEAD_BYTES)]);
        let frames = std::iter::from_fn(|| codec.split(&mut unread).ok()?);
        let dry_runs = frames.tuple_windows().filter_map(|(method, header)| {
            if (method.kind, header.kind) != (FrameKind::Method, FrameKind::Header) {
                return None;
            }
            let Ok(Method::Publish(publish)) = Method::parse(method.payload()) else {
                return None;
            };
            // A key that is not UTF-8 would make the broker close the connection too early.
            str::from_utf8(publish.routing_key).ok()?;
            marks.delayed_exchange(publish.exchange)?;
            let properties =
                Properties::parse(parse_content_header(header.payload()).ok()?.1).ok()?;
            let dry_run = DryRun::new(publish.exchange, publish.routing_key, &properties);
            // A dry run has its own header, and the broker closes the connection if it is too long.
            header_fits(dry_run.properties.len(), codec.frame_max).then_some(dry_run)
        });
        let uncached = dry_runs.filter(|it| !self.cache.contains(it) && !check.needed.contains(it));
        check.ahead = uncached.unique().collect();
    }
}
