//! Keeps callers apart inside an engine: each gets a cache of its own, ids of its own, and no more than its key's priority.
//!
//! This changes a copy of the plan that the rules gave. So the plan cache and the reviews of rules, which go by sets of
//! rules, do not grow with the number of keys.

mod ids;

use std::sync::Arc;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::core::config::{Cache, Config, Size};
use crate::core::engine::{Cause, EngineSettings, Failure, FieldClasses, Surface, Tenancy};
use crate::core::mirror::{COPY_PRIORITY, CopyOf};
use crate::core::request::{Caller, Credentials, ParsedRequest};
use crate::core::routing::Fingerprint;
use crate::core::sampling::{
    CacheIsolation, CacheRecord, Isolation, PriorityRecord, RequestBody, SamplingPlan, WarningCode,
};
use crate::core::wire::json::{Json, Kind, quote};

/// The field that becomes a response's id.
pub const RESPONSE_ID_FIELD: &str = "request_id";
const PRIORITY: &str = "priority";
const PRIORITY_HEADERS: [&str; 2] = ["x-vllm-priority", "x-override-priority"];
/// A longer salt, or list of them, is refused, because we write it anew.
const MAX_SALTS: usize = 128 << 10;
/// A body on a path in `pass_paths` that has one of these is taken to run a model.
const PROMPT_FIELDS: [&str; 5] = ["messages", "prompt", "input", "text", "query"];

/// A request's caller, under a configuration that has keys.
pub(super) struct Tenant<'a> {
    config: &'a Config,
    request: &'a ParsedRequest,
    caller: Caller<'a>,
    cache: &'a Cache,
    /// The salt of the request's arms, which may be empty.
    arms: &'a str,
    /// A number that differs from one request to the next.
    nonce: u64,
}

/// One plan while it is made to fit its tenant.
struct Isolator<'a> {
    tenant: &'a Tenant<'a>,
    tenancy: &'a Tenancy,
    classes: &'a FieldClasses,
    plan: SamplingPlan,
    isolation: Isolation,
}

impl<'a> Tenant<'a> {
    /// Returns `None` without `[keys]`, and for a request of the gateway's own.
    pub fn of(
        config: &'a Config,
        request: &'a ParsedRequest,
        caller: Caller<'a>,
        arms: &'a str,
        nonce: u64,
    ) -> Option<Self> {
        if matches!(request.credentials, Credentials::Gateway) {
            return None;
        }
        Some(Self { config, request, caller, cache: config.caches.of(caller.name)?, arms, nonce })
    }

    pub fn isolate(&self, plan: Arc<SamplingPlan>, settings: &EngineSettings) -> Arc<SamplingPlan> {
        let endpoint = self.request.endpoint;
        let surface = endpoint.surface;
        let runs_model =
            surface.generates() || surface.pools() || matches!(surface, Surface::Audio | Surface::Other);
        if plan.refusal.is_some() || !runs_model {
            return plan;
        }
        let mut isolator = Isolator {
            tenant: self,
            tenancy: settings.dialect.tenancy(endpoint),
            classes: settings.dialect.classes(endpoint),
            plan: Arc::unwrap_or_clone(plan),
            isolation: Isolation::default(),
        };
        let result = isolator.run();
        let Isolator { mut plan, isolation, .. } = isolator;
        if let Err(failure) = result {
            return Arc::new(plan.refused(failure));
        }
        plan.isolation = Some(Box::new(isolation));
        Arc::new(plan)
    }

    /// Returns a fingerprint that shares blocks only with those of the same cache, or with none if it reads no cache.
    pub fn fingerprint(&self, prompt: &Fingerprint, reads_no_cache: bool) -> Fingerprint {
        let seed = if reads_no_cache { self.nonce } else { xxh3_64(self.cache.identity()) };
        let salted = |(hash, end): (u64, u64)| (xxh3_64_with_seed(&hash.to_le_bytes(), seed), end);
        Fingerprint::from_blocks(prompt.to_blocks().map(salted))
    }

    fn has_neighbours(&self) -> bool {
        self.config.keys.len() + usize::from(self.config.anonymous) > 1
    }
}

impl<'a> Isolator<'a> {
    fn run(&mut self) -> Result<(), Failure> {
        self.refuse_unreadable_json()?;
        self.refuse_stored_items()?;
        self.isolate_cache()?;
        self.isolate_ids()?;
        self.set_priority();
        Ok(())
    }

    /// A path in `pass_paths` takes any body. But Python reads objects that we do not, such as one with `NaN` or in
    /// UTF-16, and its ids, salt and priority would then be the client's own.
    fn refuse_unreadable_json(&self) -> Result<(), Failure> {
        let request = self.tenant.request;
        if request.body().is_some() || !self.tenant.has_neighbours() {
            return Ok(());
        }
        let is_padding = |byte: &u8| b" \t\r\n\0\xEF\xBB\xBF\xFE\xFF".contains(byte);
        match request.bytes().iter().find(|byte| !is_padding(byte)) {
            Some(b'{') => RequestBody::read(request.endpoint, request.bytes()).map(drop),
            _ => Ok(()),
        }
    }

    /// These ids are the engine's own, and nothing says whose they are.
    fn refuse_stored_items(&self) -> Result<(), Failure> {
        if !self.tenancy.may_store_items || !self.tenant.has_neighbours() {
            return Ok(());
        }
        let is_reference = |item: Json| match item.at("type") {
            Some(kind) => kind.str().as_deref() == Some("item_reference"),
            None => item.at("id").is_some() && item.at("role").is_none(),
        };
        let field = if self.value("conversation").is_some() {
            "conversation"
        } else if self.value("input").is_some_and(|input| input.items().any(is_reference)) {
            "input"
        } else {
            return Ok(());
        };
        let message = format!(
            "{field} refers to stored items, whose key is not known; send the items themselves, or previous_response_id"
        );
        Err(Failure::about(Cause::Undeliverable, field, message))
    }

    fn isolate_cache(&mut self) -> Result<(), Failure> {
        let Tenant { config, cache, arms, .. } = *self.tenant;
        let tenancy = self.tenancy;
        let field = tenancy.salt_field();
        let salts = tenancy.salts || self.is_salted_path();
        // A salt that the client chose never reaches an engine, which may read more than its table says.
        if salts || self.has(field) || self.is_json() && self.classes.reads(field) {
            let salt = |client_salt: &[u8]| quote(&cache.salt(arms, client_salt));
            let sent = self.rewritten(field, salt)?.unwrap_or_else(|| salt(b""));
            self.plan.edit(field, sent);
        }
        let isolation = if salts {
            CacheIsolation::Salted
        } else if !config.caches.are_several || !self.has_prompt() {
            return Ok(());
        } else if let Some(switch) = &tenancy.reuse_switch {
            self.switch_reuse_off(switch);
            CacheIsolation::ReuseOff
        } else {
            CacheIsolation::Unsalted
        };
        self.isolation.cache = Some(CacheRecord { isolation, group: cache.group.clone() });
        Ok(())
    }

    fn switch_reuse_off(&mut self, switch: &str) {
        if self.value(switch).is_some_and(|given| given.bool() != Some(false)) {
            self.warn(
                switch,
                format!("{switch} is sent as false: this engine cannot keep keys' caches apart"),
            );
        }
        self.plan.edit(switch, "false");
        if let Some(path) = &self.tenancy.reuse_override
            && let Some((outer, _)) = path.split_once('.')
            && self.has(outer)
        {
            self.plan.edit(path, "false");
        }
    }

    /// A client's value is in the engine's own order, as it would be without the gateway.
    fn set_priority(&mut self) {
        let tenancy = self.tenancy;
        let is_copy = self.tenant.request.head.extensions.get::<CopyOf>().is_some();
        let key = if is_copy { COPY_PRIORITY } else { self.tenant.caller.key.map_or(0, |key| key.priority) };
        let headers = &self.tenant.request.head.headers;
        let passed = PRIORITY_HEADERS.into_iter().filter(|&name| self.passes_header(name));
        let passed: Vec<_> = passed.filter_map(|name| Some((name, headers.get(name)?))).collect();
        let in_header = passed.iter().find_map(|(_, value)| value.to_str().ok()?.trim().parse().ok());
        let is_passed_path = self.tenant.request.endpoint.surface == Surface::Other;
        let takes_field = self.is_json() && self.classes.reads(PRIORITY)
            || self.is_salted_path()
            || is_passed_path && self.has(PRIORITY);
        // Where the engine does not read the field, the plan has warned of it already.
        let given = if takes_field { self.value(PRIORITY) } else { None };
        let in_body = given.and_then(|given| given.f64().or_else(|| given.str()?.trim().parse().ok()));
        // The cast saturates, and vLLM takes no more than 32 bits.
        let requested = in_header.or(in_body).map(|number: f64| number as i32);
        let is_given = !passed.is_empty() || given.is_some();

        let takes_header = tenancy.priority_in_header || !passed.is_empty();
        let order = tenancy.priority.filter(|_| takes_field || takes_header);
        let sent = order.and_then(|order| {
            let allowed = order.value_for(key);
            let value = requested.map_or(allowed, |requested| order.later(requested, allowed));
            (value != 0 || is_given || tenancy.priority_defaults_to_last).then_some(value)
        });

        match sent {
            Some(value) if takes_field => self.plan.edit(PRIORITY, value.to_string()),
            _ if self.has(PRIORITY) => self.plan.remove(PRIORITY),
            _ => {}
        }
        self.isolation.headers.extend(passed.iter().map(|(name, _)| (name.to_string(), None)));
        if takes_header && let Some((name, value)) = tenancy.priority_header.clone().zip(sent) {
            self.isolation.headers.push((name, Some(value.to_string())));
        }
        match sent {
            Some(value) if is_given && requested != sent => {
                self.warn(
                    PRIORITY,
                    format!("priority is sent as {value}: a request may only lower its key's"),
                );
            }
            None if is_given => {
                self.warn(PRIORITY, "priority is left out: the engine is not known to use it here")
            }
            _ => {}
        }
        if key != 0 || is_given || sent.is_some() {
            self.isolation.priority = Some(PriorityRecord { key, requested, sent });
        }
    }

    /// Returns the JSON that `rewrite` makes of the string in `field`, or of each one in a batch's list.
    fn rewritten(&self, field: &str, rewrite: impl Fn(&[u8]) -> String) -> Result<Option<String>, Failure> {
        let Some(given) = self.value(field) else { return Ok(None) };
        let invalid = || {
            let limit = Size(MAX_SALTS as u64);
            let message = format!("{field} must be a string, or a list of strings, of at most {limit}");
            Failure::about(Cause::InvalidValue, field, message)
        };
        let one = |value: Json| value.bytes().map(|text| rewrite(&text)).ok_or_else(invalid);
        match given.kind() {
            _ if given.raw().len() > MAX_SALTS => Err(invalid()),
            // SGLang 0.5.15 takes an empty list for no salt at all.
            Kind::Array if given.items().next().is_none() => Ok(None),
            Kind::Array => {
                let all: Vec<_> = given.items().map(one).collect::<Result<_, _>>()?;
                Ok(Some(format!("[{}]", all.join(","))))
            }
            _ => one(given).map(Some),
        }
    }

    fn warn(&mut self, field: &str, message: impl Into<String>) {
        self.plan.warnings.push(WarningCode::Replaced, field, message);
    }

    /// Returns whether the body is one that we can edit.
    fn is_json(&self) -> bool {
        self.tenant.request.body().is_some() && !self.tenant.request.is_form()
    }

    /// Returns a member of a JSON body, even if it is `null`.
    fn member(&self, field: &str) -> Option<Json<'a>> {
        if self.is_json() { self.tenant.request.body()?.body.get(field) } else { None }
    }

    fn has(&self, field: &str) -> bool {
        self.member(field).is_some()
    }

    fn value(&self, field: &str) -> Option<Json<'a>> {
        self.member(field)?.non_null()
    }

    fn has_prompt(&self) -> bool {
        self.tenant.request.endpoint.surface != Surface::Other
            || PROMPT_FIELDS.iter().any(|field| self.has(field))
    }

    fn is_salted_path(&self) -> bool {
        let path = self.tenant.request.head.uri.path();
        self.is_json() && self.tenancy.salted_paths.iter().any(|salted| salted == path)
    }

    fn passes_header(&self, name: &str) -> bool {
        self.tenant.config.pass_headers.iter().any(|passed| passed == name)
    }
}
