//! The classes of backend that a treated request could go to.

use std::rc::Rc;
use std::sync::Arc;

use super::Treatment;
use crate::core::engine::{Endpoint, EngineSettings};

/// Backends that would treat a request alike: they share a pool, the model that answers, and their settings.
#[derive(Clone)]
pub struct BackendClass {
    pub pool: String,
    /// The model that would answer, if that is known.
    pub served: Option<String>,
    pub settings: Arc<EngineSettings>,
    /// The adapter in the name that it is asked for.
    adapter: Option<String>,
}

impl BackendClass {
    /// Returns the class of a backend that lists `models`, and would be asked for the model `name`.
    pub fn new(pool: &str, settings: &Arc<EngineSettings>, models: &[String], name: Option<&str>) -> Self {
        let is_own_name = matches!(models, [only] if name == Some(only));
        let adapter = name.filter(|_| !is_own_name).and_then(|name| {
            let (base, suffix) = name.rsplit_once(':')?;
            settings.means_adapter(suffix, models.iter().any(|model| model == base)).then_some(suffix)
        });
        let served = match (models, adapter) {
            // A backend with one model answers from that, whatever it is called.
            ([only], Some(adapter)) if !settings.is_default_adapter(adapter) => {
                Some(format!("{only}:{adapter}"))
            }
            ([only], _) => Some(only.clone()),
            _ => name.map(Into::into),
        };
        Self { pool: pool.into(), served, settings: settings.clone(), adapter: adapter.map(str::to_owned) }
    }

    /// Returns false if the model is an adapter that would not run on this endpoint.
    pub fn can_serve(&self, endpoint: &Endpoint) -> bool {
        self.adapter.as_ref().is_none_or(|adapter| self.settings.can_deliver_adapter(adapter, endpoint))
    }
}

/// The classes that serve a treatment, or `None` if no backend can.
pub(super) type ClassList = Option<Rc<[BackendClass]>>;

/// Looks up the classes for one model and route, once for each destination that treatments give.
pub(super) struct ClassCache<'c, 'f> {
    look_up: &'f dyn Fn(&Treatment) -> Option<Vec<BackendClass>>,
    found: Vec<(Destination<'c>, ClassList)>,
}

/// The part of a treatment that decides where a request goes.
#[derive(PartialEq)]
struct Destination<'c> {
    pools: Option<&'c [String]>,
    /// An arm's `served_as`, after the name of its experiment, which decides what becomes of an adapter.
    served_as: Option<(&'c str, &'c str)>,
}

impl<'c, 'f> ClassCache<'c, 'f> {
    pub fn new(look_up: &'f dyn Fn(&Treatment) -> Option<Vec<BackendClass>>) -> Self {
        Self { look_up, found: Vec::new() }
    }

    pub fn get(&mut self, treatment: &Treatment<'c>) -> ClassList {
        let served_as = treatment
            .arms
            .iter()
            .find_map(|(experiment, arm)| Some((experiment.name.as_str(), arm.served_as.as_deref()?)));
        let destination = Destination { pools: treatment.pools(), served_as };
        if let Some((_, classes)) = self.found.iter().find(|(known, _)| *known == destination) {
            return classes.clone();
        }
        let classes = (self.look_up)(treatment).map(Rc::from);
        self.found.push((destination, classes.clone()));
        classes
    }

    /// Returns the results so far, in the order in which they were first asked for.
    pub fn found(&self) -> impl Iterator<Item = &ClassList> {
        self.found.iter().map(|(_, classes)| classes)
    }
}
