//! Tracks for each vhost whether the sidecar can work with the broker, and if not, why.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Intake,
    Release,
}

/// A notice is a problem that the operator has to hear of, but that leaves the sidecar ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notice {
    /// The shim has messages in a vhost that is closed to the sidecar's user.
    Closed,
    StoreReplaced,
    UnreadIntake,
}

/// A role's status is `None` until its first attempt to connect has ended.
type RoleStatus = Option<Result<(), String>>;

#[derive(Debug)]
pub struct Readiness(Mutex<BTreeMap<Arc<str>, VhostReadiness>>);

#[derive(Debug, Default)]
struct VhostReadiness {
    /// This field is true if a flag names the vhost. The sidecar is not ready until it has tried
    /// all such vhosts.
    is_configured: bool,
    roles: [RoleStatus; 2],
    notices: BTreeMap<Notice, String>,
}

impl Readiness {
    pub fn new(configured: &[Arc<str>]) -> Self {
        let vhost = || VhostReadiness {
            is_configured: true,
            ..VhostReadiness::default()
        };
        let vhosts = configured.iter().map(|name| (name.clone(), vhost()));
        Self(Mutex::new(vhosts.collect()))
    }

    pub fn set(&self, vhost: &Arc<str>, role: Role, status: Result<(), String>) {
        let mut vhosts = self.0.lock();
        vhosts.entry(vhost.clone()).or_default().roles[role as usize] = Some(status);
    }

    pub fn set_notice(&self, vhost: &Arc<str>, notice: Notice, text: Option<String>) {
        let mut vhosts = self.0.lock();
        let notices = &mut vhosts.entry(vhost.clone()).or_default().notices;
        match text {
            Some(text) => notices.insert(notice, text),
            None => notices.remove(&notice),
        };
    }

    /// Removes one role's status in a vhost that is no longer served. The vhost is forgotten once
    /// neither role has a status, unless messages still wait there.
    pub fn forget(&self, vhost: &str, role: Role) {
        let mut vhosts = self.0.lock();
        if let Some(known) = vhosts.get_mut(vhost) {
            known.roles[role as usize] = None;
            if known.roles == [None, None] && !known.notices.contains_key(&Notice::Closed) {
                vhosts.remove(vhost);
            }
        }
    }

    /// Tells `act` whether the role works in some vhost. No status changes until `act` returns.
    pub fn with_any_working(&self, role: Role, act: impl FnOnce(bool)) {
        let vhosts = self.0.lock();
        act(vhosts
            .values()
            .any(|it| it.roles[role as usize] == Some(Ok(()))));
    }

    /// Returns whether the sidecar is ready, and a line for each problem. One working vhost is
    /// enough, since a load balancer would otherwise take the gateway from all vhosts when one is
    /// broken.
    pub fn report(&self) -> (bool, Vec<String>) {
        let vhosts = self.0.lock();
        let mut problems = Vec::new();
        for (name, vhost) in vhosts.iter() {
            let errors = vhost.roles.iter().filter_map(|status| match status {
                None => vhost.is_configured.then_some("connecting to the broker"),
                Some(status) => status.as_ref().err().map(String::as_str),
            });
            let texts = errors.chain(vhost.notices.values().map(String::as_str));
            problems.extend(texts.map(|text| format!("vhost {name:?}: {text}")));
        }
        problems.dedup();
        let mut configured = vhosts.values().filter(|it| it.is_configured);
        let started = configured.all(|it| it.roles.iter().all(Option::is_some));
        let works = |vhost: &VhostReadiness| vhost.roles.iter().all(|it| *it == Some(Ok(())));
        (started && vhosts.values().any(works), problems)
    }
}
