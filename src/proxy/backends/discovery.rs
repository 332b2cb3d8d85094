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
    /// Its pod's, or else its address.
    pub name: String,
    pub url: BaseUrl,
}

/// It looks until it is dropped.
pub struct Source {
    pub discovery: Discovery,
    /// `None` until the first answer.
    found: watch::Receiver<Option<Found>>,
    _task: JoinSet<()>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Found {
    pub members: Vec<Member>,
    /// Why the list may be out of date.
    trouble: Option<String>,
}

/// Where a source's task leaves what it learns.
struct Reporter {
    found: watch::Sender<Option<Found>>,
    discovered: Arc<Notify>,
}

/// One look, for a command that does not keep running. The error says why it has no members.
pub async fn discover(discovery: &Discovery) -> Result<Vec<Member>, (FindingCode, String)> {
    let source = Source::start(discovery, Arc::default());
    source.first_answer().await;
    let members = source.found().members;
    match source.verdicts(members.is_empty()) {
        (Some(failing), _) => Err((FindingCode::DiscoveryFailing, failing)),
        (_, Some(empty)) => Err((FindingCode::PoolEmpty, empty)),
        _ => Ok(members),
    }
}

impl Member {
    pub fn at(url: &BaseUrl) -> Self {
        Self { name: url.to_string(), url: url.clone() }
    }

    /// A new pod at an old address has none of the old one's cache.
    pub(super) fn id(&self) -> BackendId {
        match self.name == self.url.as_str() {
            true => BackendId::of(&self.name),
            false => BackendId::of(&format!("{} {}", self.name, self.url)),
        }
    }
}

impl Source {
    /// It tells `discovered` of each change.
    pub fn start(discovery: &Discovery, discovered: Arc<Notify>) -> Self {
        let ((sender, found), mut task) = (watch::channel(None), JoinSet::new());
        let reporter = Reporter { found: sender, discovered };
        match discovery.clone() {
            Discovery::Dns { name, port } => task.spawn(dns::follow(name, port, reporter)),
            Discovery::Kubernetes(service) => task.spawn(kubernetes::follow(service, reporter)),
        };
        Self { discovery: discovery.clone(), found, _task: task }
    }

    pub async fn first_answer(&self) {
        self.found.clone().wait_for(Option::is_some).await.ok();
    }

    pub fn found(&self) -> Found {
        self.found
            .borrow()
            .clone()
            .unwrap_or_else(|| Found { members: Vec::new(), trouble: Some("no answer yet".into()) })
    }

    /// The messages of `discovery_failing` and of `pool_empty`. At most one stands.
    pub fn verdicts(&self, is_empty: bool) -> (Option<String>, Option<String>) {
        let (Found { members, trouble }, source) = (self.found(), &self.discovery);
        let stands = if members.is_empty() { "the pool has no backends" } else { "the last list stands" };
        match trouble {
            Some(why) => (Some(format!("cannot follow {source}, so {stands}: {why}")), None),
            None if !is_empty => (None, None),
            None if members.is_empty() => (
                None,
                Some(format!("{source} has no ready endpoint: check its name, its selector and its pods")),
            ),
            None => (None, Some(format!("every backend of {source} is in another pool already"))),
        }
    }
}

impl Reporter {
    /// `members` replace the last list, if there are new ones.
    fn report(&self, members: Option<Vec<Member>>, trouble: Option<String>) {
        let (members, trouble) = match members {
            Some(members) if members.len() > MAX_MEMBERS => {
                (None, Some(format!("it has over {MAX_MEMBERS} addresses")))
            }
            members => (members, trouble),
        };
        let last = self.found.borrow().clone();
        let mut members = members.or_else(|| Some(last.as_ref()?.members.clone())).unwrap_or_default();
        members.sort();
        let next = Some(Found { members, trouble });
        if next != last {
            self.found.send_replace(next);
            self.discovered.notify_one();
        }
    }
}
