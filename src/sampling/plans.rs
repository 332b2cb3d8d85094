//! Remembers plans, for most requests differ from an earlier one only in their prompt.
//!
//! A remembered plan is made from its key and from nothing else: not from the request, but from the request's
//! [gist](super::Request::gist). So it cannot depend on anything that the key leaves out.

use std::num::NonZeroUsize;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};

use lru::LruCache;

use super::{Plan, Policy, Request};
use crate::api::Settings;
use crate::config::{Config, Mode};

/// The least recently used makes room.
pub(super) const MAX_PLANS: NonZeroUsize = NonZeroUsize::new(512).unwrap();

pub struct Plans {
    /// Rules are known by their address, which is theirs for as long as this lives.
    _config: Arc<Config>,
    plans: Mutex<Remembered>,
}

/// Each plan holds on to its settings, which are known by their address too.
type Remembered = LruCache<Basis, (Arc<Plan>, Arc<Settings>)>;

#[derive(PartialEq, Eq, Hash)]
struct Basis {
    gist: Arc<str>,
    tag: Option<Mode>,
    /// Of the endpoint, the settings, the model, the key and each arm.
    addresses: Vec<usize>,
    mode: Option<Mode>,
    salt: Option<String>,
    served_as: Option<String>,
    strict: bool,
    lenient: bool,
}

impl Plans {
    /// For policies whose rules are all in `config`.
    pub fn new(config: Arc<Config>) -> Self {
        Self { _config: config, plans: Mutex::new(LruCache::new(MAX_PLANS)) }
    }

    /// `None` for a plan that is not worth remembering.
    fn get(&self, request: &Request, policy: &Policy, settings: &Arc<Settings>) -> Option<Arc<Plan>> {
        let basis = Basis::of(request, policy, settings)?;
        if let Some((plan, _)) = self.plans().get(&basis) {
            return Some(plan.clone());
        }
        let gist = Request::read(request.endpoint, basis.gist.as_bytes()).ok()?.with_tag(basis.tag);
        let plan = Arc::new(Plan::new(&gist, policy, settings));
        drop(gist);
        // The oldest is dropped after the lock.
        let _oldest = self.plans().push(basis, (plan.clone(), settings.clone()));
        Some(plan)
    }

    fn plans(&self) -> MutexGuard<'_, Remembered> {
        crate::sync::lock(&self.plans)
    }
}

impl Policy<'_> {
    /// As [`Plan::new`].
    pub fn plan(&self, request: &Request, settings: &Arc<Settings>) -> Arc<Plan> {
        let remembered = self.plans.and_then(|plans| plans.get(request, self, settings));
        remembered.unwrap_or_else(|| Arc::new(Plan::new(request, self, settings)))
    }
}

impl Basis {
    fn of(request: &Request, policy: &Policy, settings: &Settings) -> Option<Self> {
        // Every field is named, so that a new one cannot be forgotten here.
        let Policy { model, key, arms, mode, salt, strict, lenient, warnings, served_as, fit, plans: _ } =
            policy;
        let is_usual = request.endpoint.generates() && fit.is_none() && warnings.iter().next().is_none();
        let gist = is_usual.then(|| request.gist())??;
        let fixed =
            [address(request.endpoint), address(settings), model.map_or(0, address), key.map_or(0, address)];
        Some(Self {
            gist,
            tag: policy.tag(request),
            addresses: fixed.into_iter().chain(arms.iter().copied().map(address)).collect(),
            mode: *mode,
            salt: salt.clone(),
            served_as: served_as.clone(),
            strict: *strict,
            lenient: *lenient,
        })
    }
}

fn address<T>(of: &T) -> usize {
    ptr::from_ref(of).addr()
}
