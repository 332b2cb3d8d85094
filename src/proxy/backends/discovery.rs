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

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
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
    members: Vec<Member>,
    /// Why the list may be out of date.
    error: Option<String>,
}

/// The finding `discovery_failing` or `pool_empty`.
pub struct DiscoveryProblem {
    pub code: FindingCode,
    pub message: String,
}

/// Where a source's task leaves what it learns.
struct Reporter {
    latest: watch::Sender<Option<MemberList>>,
    discovered: Arc<Notify>,
}

/// Lists the members once, for a command that does not keep running.
pub async fn discover(discovery: &Discovery) -> Result<Vec<Member>, DiscoveryProblem> {
    let source = DiscoverySource::start(discovery, Arc::default());
    source.first_answer().await;
    let members = source.members();
    source.problem(members.is_empty()).map_or(Ok(members), Err)
}

impl Member {
    pub fn at(url: &BaseUrl) -> Self {
        Self { name: url.to_string(), url: url.clone() }
    }

    /// A new pod at an old address has none of the old one's cache.
    pub fn id(&self) -> BackendId {
        if self.name == self.url.as_str() {
            BackendId::of(&self.name)
        } else {
            BackendId::of(&format!("{} {}", self.name, self.url))
        }
    }
}

impl DiscoverySource {
    /// The source notifies `discovered` of each change.
    pub fn start(discovery: &Discovery, discovered: Arc<Notify>) -> Self {
        let (sender, latest) = watch::channel(None);
        let reporter = Reporter { latest: sender, discovered };
        let mut task = JoinSet::new();
        match discovery.clone() {
            Discovery::Dns { name, port } => task.spawn(dns::follow(name, port, reporter)),
            Discovery::Kubernetes(service) => task.spawn(kubernetes::follow(service, reporter)),
        };
        Self { discovery: discovery.clone(), latest, _task: task }
    }

    pub async fn first_answer(&self) {
        self.latest.clone().wait_for(Option::is_some).await.ok();
    }

    pub fn members(&self) -> Vec<Member> {
        self.latest.borrow().as_ref().map(|list| list.members.clone()).unwrap_or_default()
    }

    /// `pool_is_empty` says whether the pool is left without backends once those of other pools are taken out.
    pub fn problem(&self, pool_is_empty: bool) -> Option<DiscoveryProblem> {
        let source = &self.discovery;
        let latest = self.latest.borrow();
        let has_members = latest.as_ref().is_some_and(|list| !list.members.is_empty());
        if let Some(why) = latest.as_ref().map_or(Some("no answer yet"), |list| list.error.as_deref()) {
            let consequence = if has_members { "the last list stands" } else { "the pool has no backends" };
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

impl Reporter {
    /// Without `members`, the last list stays.
    fn report(&self, mut members: Option<Vec<Member>>, mut error: Option<String>) {
        if members.take_if(|members| members.len() > MAX_MEMBERS).is_some() {
            error = Some(format!("it has over {MAX_MEMBERS} addresses"));
        }
        let last = self.latest.borrow().clone();
        let mut members = members.or_else(|| Some(last.as_ref()?.members.clone())).unwrap_or_default();
        members.sort();
        let next = Some(MemberList { members, error });
        if next != last {
            self.latest.send_replace(next);
            self.discovered.notify_one();
        }
    }
}
