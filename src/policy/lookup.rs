//! Finds the policies that match an exchange or a queue, and merges them with the defaults.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use globset::{Glob, GlobSet};
use itertools::Itertools;
use parking_lot::{Mutex, MutexGuard};

use super::definition::{Checked, Policy};
use crate::message::{DelayLimits, Target};
use crate::store::{Config, Store, StoredPolicy};

pub const POLICIES_MAX: usize = 10_000;
/// Publishers choose the names, so each cache holds at most this many.
const CACHED_MAX: usize = 16_384;

/// The flags give these values, which hold where no policy sets another.
#[derive(Clone, Debug)]
pub struct Defaults {
    pub max_delay_ms: u64,
    pub release_rate: Option<f64>,
    pub release_attempts: u32,
    pub retry_backoff_ms: Vec<u64>,
}

/// These are the values that hold for one exchange.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExchangePolicy {
    pub delay_limits: DelayLimits,
    pub release_rate: Option<f64>,
    pub release_attempts: u32,
    pub max_lateness_ms: Option<u64>,
    pub max_bytes: Option<u64>,
    pub drops_unroutable: bool,
}

/// These are the values that hold for one queue.
#[derive(Clone, Debug, PartialEq)]
pub struct QueuePolicy {
    pub retry_backoff_ms: Arc<[u64]>,
    pub retry_jitter: f64,
}

/// This type answers from the store's current policies.
pub struct Policies {
    pub defaults: Defaults,
    store: Store,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    version: u64,
    /// The policy that wins a key comes first. Each set of globs has the same order.
    policies: Vec<Checked>,
    vhosts: GlobSet,
    exchanges: GlobSet,
    queues: GlobSet,
    by_exchange: HashMap<Target, ExchangePolicy>,
    by_queue: HashMap<(Arc<str>, String), QueuePolicy>,
}

impl Policies {
    pub fn new(store: Store, defaults: Defaults) -> Self {
        Self {
            defaults,
            store,
            index: Mutex::default(),
        }
    }

    /// Returns every policy, in the order of the names.
    pub fn stored(config: &Config) -> Vec<Policy> {
        let stored = config.settings::<StoredPolicy>().into_iter();
        Vec::from_iter(stored.filter_map(|(name, it)| Policy::from_stored(name, &it)))
    }

    /// Refuses policies that could not be applied together with the stored ones of other names.
    pub fn check_together(config: &Config, mut policies: Vec<Policy>) -> Result<(), String> {
        policies.extend(Self::stored(config));
        let policies = Vec::from_iter(policies.into_iter().unique_by(|it| it.name.clone()));
        if policies.len() > POLICIES_MAX {
            return Err(format!("xdelay keeps at most {POLICIES_MAX} policies"));
        }
        Index::new(&policies).map(drop)
    }

    pub fn for_exchange(&self, target: &Target) -> ExchangePolicy {
        if self.store.config().policy_version() == 0 {
            return self.merge_for_exchange(&[]);
        }
        let mut index = self.index();
        if let Some(policy) = index.by_exchange.get(target) {
            return *policy;
        }
        let policy = self.merge_for_exchange(&index.matching_exchange(target));
        if index.by_exchange.len() >= CACHED_MAX {
            index.by_exchange.clear();
        }
        index.by_exchange.insert(target.clone(), policy);
        policy
    }

    pub fn for_queue(&self, vhost: &Arc<str>, queue: &str) -> QueuePolicy {
        let (mut index, key) = (self.index(), (vhost.clone(), queue.into()));
        if let Some(policy) = index.by_queue.get(&key) {
            return policy.clone();
        }
        let matching = index.matching(vhost, index.queues.matches(queue));
        let keys = || matching.iter().map(|it| &it.for_queues);
        let backoff = keys().find_map(|it| it.retry_backoff_ms.as_deref());
        let policy = QueuePolicy {
            retry_backoff_ms: backoff.unwrap_or(&self.defaults.retry_backoff_ms).into(),
            retry_jitter: keys().find_map(|it| it.retry_jitter).unwrap_or(0.0),
        };
        if index.by_queue.len() >= CACHED_MAX {
            index.by_queue.clear();
        }
        index.by_queue.insert(key, policy.clone());
        policy
    }

    /// Returns the names of the policies that set a key for the exchange, the winning one first.
    pub fn names_for_exchange(&self, target: &Target) -> Vec<String> {
        let index = self.index();
        let matching = index.matching_exchange(target).into_iter();
        let setting = matching.filter(|it| it.for_exchanges != Default::default());
        setting.map(|it| it.name.clone()).collect()
    }

    pub fn has_quota(&self) -> bool {
        let sets_quota = |it: &Checked| it.for_exchanges.max_bytes.is_some();
        self.index().policies.iter().any(sets_quota)
    }

    fn merge_for_exchange(&self, matching: &[&Checked]) -> ExchangePolicy {
        let (defaults, keys) = (&self.defaults, || {
            matching.iter().map(|it| &it.for_exchanges)
        });
        let max_delay_ms = keys().find_map(|it| it.max_delay_ms);
        let attempts = keys().find_map(|it| it.release_attempts);
        ExchangePolicy {
            delay_limits: DelayLimits {
                max_delay_ms: max_delay_ms.unwrap_or(defaults.max_delay_ms),
                spread_ms: keys().find_map(|it| it.spread_ms).unwrap_or(0),
            },
            release_rate: (keys().find_map(|it| it.release_rate)).or(defaults.release_rate),
            release_attempts: attempts.unwrap_or(defaults.release_attempts),
            max_lateness_ms: keys().find_map(|it| it.max_lateness_ms),
            max_bytes: keys().find_map(|it| it.max_bytes),
            drops_unroutable: keys().find_map(|it| it.drops_unroutable) == Some(true),
        }
    }

    /// Returns the index, which it builds again if a policy has changed.
    fn index(&self) -> MutexGuard<'_, Index> {
        let mut index = self.index.lock();
        let version = self.store.config().policy_version();
        if index.version != version {
            match Index::new(&Self::stored(self.store.config())) {
                Ok(new) => *index = new,
                Err(error) => tracing::error!("the earlier policies stay in force: {error}"),
            }
            index.version = version;
        }
        index
    }
}

impl Index {
    fn new(policies: &[Policy]) -> Result<Self, String> {
        let mut policies: Vec<_> = policies
            .iter()
            .map(Policy::check)
            .collect::<Result<_, _>>()?;
        policies.sort_by_key(|it| Reverse(it.priority));
        let set = |glob: fn(&Checked) -> &Glob| {
            let set = GlobSet::new(policies.iter().map(glob));
            set.map_err(|_| "the policies' globs are too many to match: make them simpler")
        };
        Ok(Self {
            vhosts: set(|it| &it.vhost)?,
            exchanges: set(|it| &it.exchange)?,
            queues: set(|it| &it.queue)?,
            policies,
            ..Self::default()
        })
    }

    /// Dead letters have no policy, so that none can hold them back or drop them.
    fn matching_exchange(&self, target: &Target) -> Vec<&Checked> {
        match target.is_dead_letters() {
            true => Vec::new(),
            false => self.matching(&target.vhost, self.exchanges.matches(&*target.exchange)),
        }
    }

    /// Returns the policies at these ascending places that also match the vhost.
    fn matching(&self, vhost: &str, places: Vec<usize>) -> Vec<&Checked> {
        let of_vhost = self.vhosts.matches(vhost);
        let both = places
            .iter()
            .filter(|it| of_vhost.binary_search(it).is_ok());
        both.map(|&place| &self.policies[place]).collect()
    }
}
