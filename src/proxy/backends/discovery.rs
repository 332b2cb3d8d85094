//! Finds a pool's backends, and keeps the last list for as long as it cannot get another.

mod dns;
mod kubernetes;

use std::sync::Arc;

use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use crate::core::config::{BaseUrl, Discovery};
use crate::core::record::FindingCode;
use crate::core::routing::BackendId;

const MAX_MEMBERS: usize = 4096;

/// One backend of a pool, as the configuration or discovery names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolMember {
    /// The name of its pod, or else its address.
    pub name: String,
    pub url: BaseUrl,
}

/// Follows one pool's Service or DNS name until it is dropped.
pub struct DiscoverySource {
    pub discovery: Discovery,
    /// It holds `None` until the first answer.
    latest: watch::Receiver<Option<MemberList>>,
    _task: JoinSet<()>,
}

#[derive(Clone, PartialEq)]
struct MemberList {
    members: Vec<PoolMember>,
    /// Why the list may be out of date.
    error: Option<String>,
}

/// The finding `discovery_failing` or `pool_empty`.
pub struct DiscoveryProblem {
    pub code: FindingCode,
    pub message: String,
}

/// The sending end of a [`DiscoverySource`], which its task holds.
struct MemberPublisher {
    latest: watch::Sender<Option<MemberList>>,
    discovered: Arc<Notify>,
}

/// Lists the members once, for a command that does not keep running.
pub async fn discover(discovery: &Discovery) -> Result<Vec<PoolMember>, DiscoveryProblem> {
    let source = DiscoverySource::start(discovery, Arc::default());
    source.first_answer().await;
    let members = source.members();
    match source.problem(members.is_empty()) {
        Some(problem) => Err(problem),
        None => Ok(members),
    }
}

impl PoolMember {
    pub fn at(url: &BaseUrl) -> Self {
        Self { name: url.to_string(), url: url.clone() }
    }

    /// Returns the backend's id. It covers the name too, because a new pod at an old address has none of the old
    /// one's cache.
    pub fn id(&self) -> BackendId {
        if self.name == self.url.as_str() {
            BackendId::of(&self.name)
        } else {
            BackendId::of(&format!("{} {}", self.name, self.url))
        }
    }
}

impl DiscoverySource {
    /// Starts to follow the pool's backends. The source notifies `discovered` of each change.
    pub fn start(discovery: &Discovery, discovered: Arc<Notify>) -> Self {
        let (sender, latest) = watch::channel(None);
        let publisher = MemberPublisher { latest: sender, discovered };
        let mut task = JoinSet::new();
        match discovery.clone() {
            Discovery::Dns { name, port } => task.spawn(dns::follow(name, port, publisher)),
            Discovery::Kubernetes(service) => task.spawn(kubernetes::follow(service, publisher)),
        };
        Self { discovery: discovery.clone(), latest, _task: task }
    }

    pub async fn first_answer(&self) {
        self.latest.clone().wait_for(Option::is_some).await.ok();
    }

    pub fn members(&self) -> Vec<PoolMember> {
        self.latest.borrow().as_ref().map(|list| list.members.clone()).unwrap_or_default()
    }

    /// Returns the source's finding, if it has one. `pool_is_empty` says whether the pool is left without backends
    /// once those of other pools are taken out.
    pub fn problem(&self, pool_is_empty: bool) -> Option<DiscoveryProblem> {
        let source = &self.discovery;
        let latest = self.latest.borrow();
        let has_members = latest.as_ref().is_some_and(|list| !list.members.is_empty());
        let error = match latest.as_ref() {
            Some(list) => list.error.as_deref(),
            None => Some("no answer yet"),
        };
        if let Some(why) = error {
            let consequence = if has_members {
                "the last list of backends stays in use"
            } else {
                "the pool has no backends"
            };
            let message = format!("cannot follow {source}, so {consequence}: {why}");
            return Some(DiscoveryProblem { code: FindingCode::DiscoveryFailing, message });
        }
        if !pool_is_empty {
            return None;
        }
        let message = if has_members {
            format!("every backend of {source} is in another pool already")
        } else {
            format!("{source} has no ready endpoint: check its name, its selector and its pods")
        };
        Some(DiscoveryProblem { code: FindingCode::PoolEmpty, message })
    }
}

impl MemberPublisher {
    /// Publishes the members and the error, if either has changed. Without `members`, the last list stays.
    fn publish(&self, mut members: Option<Vec<PoolMember>>, mut error: Option<String>) {
        if members.as_ref().is_some_and(|members| members.len() > MAX_MEMBERS) {
            members = None;
            error = Some(format!("it has over {MAX_MEMBERS} addresses"));
        }
        let last = self.latest.borrow().clone();
        let mut members = match (members, &last) {
            (Some(members), _) => members,
            (None, Some(last)) => last.members.clone(),
            (None, None) => Vec::new(),
        };
        members.sort();
        let next = Some(MemberList { members, error });
        if next != last {
            self.latest.send_replace(next);
            self.discovered.notify_one();
        }
    }
}
