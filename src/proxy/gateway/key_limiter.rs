//! Holds each key to its limits, as [`crate::core::quota`] decides. The counts go by the key's name, so they outlast a
//! reload. A key without limits has no counts, and its requests take no lock here.

mod headers;
mod limited_key;
mod link;
mod store;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use jiff::Timestamp;

pub use self::limited_key::{KeyStatus, LimitedKey, Permit, Reservation};
use self::link::Outbox;
use self::store::Saver;
use crate::core::config::{Config, Share};
use crate::core::quota::{Now, RunId};
use crate::core::request::Caller;
use crate::core::sync::lock;
use crate::proxy::services::Services;

pub struct KeyLimiter {
    table: Arc<KeyTable>,
    /// The folder that keeps the use of tokens. Without one, it is only in memory.
    folder: OnceLock<PathBuf>,
    /// It starts with the first configuration that has a budget.
    saver: OnceLock<Option<Saver>>,
}

/// The keys that have limits, or have had them and still have use that counts.
struct KeyTable {
    context: Arc<Context>,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    keys: BTreeMap<Arc<str>, Arc<LimitedKey>>,
    /// The number of replicas that each take their part, while Valkey is out of reach.
    split_between: Option<u32>,
    /// The number of replicas that were last known to share the limits.
    replicas: u32,
}

/// What every key needs beside its own counts.
struct Context {
    services: Arc<Services>,
    run: RunId,
    outbox: Outbox,
    /// Whether the use of tokens has changed since it was last saved.
    is_unsaved: AtomicBool,
}

impl KeyLimiter {
    pub fn new(services: Arc<Services>) -> Self {
        let run = services.audit.instance.to_string().into();
        let context = Context { services, run, outbox: Outbox::default(), is_unsaved: false.into() };
        let table = KeyTable { context: context.into(), entries: Mutex::default() };
        Self { table: table.into(), folder: OnceLock::new(), saver: OnceLock::new() }
    }

    /// Keeps the use of tokens beside the audit log. Call it before the first configuration.
    pub fn keep_beside(&self, audit_dir: &std::path::Path) {
        self.folder.get_or_init(|| audit_dir.join(store::FOLDER));
    }

    /// Gives counts to the keys that had no limits, so that their first requests under `config` find them. The first
    /// budget makes it read what earlier runs have saved, so it may block. [`Self::configure`] must follow.
    pub fn prepare(&self, config: &Config) {
        let mut entries = lock(&self.table.entries);
        for (name, key) in config.keys.iter().filter(|(_, key)| key.quota.is_limited()) {
            let counts = entries.key(name, &self.table.context);
            if counts.status().is_none() {
                counts.set_quota(key.quota.clone());
            }
        }
        drop(entries);
        if let Some(folder) = self.folder.get()
            && config.keys.values().any(|key| !key.quota.tokens.is_empty())
        {
            self.saver.get_or_init(|| Saver::start(folder.clone(), self.table.clone()));
        }
    }

    /// Takes up all keys' limits, once `config` is the one that requests see.
    pub fn configure(&self, config: &Config) {
        let mut entries = lock(&self.table.entries);
        for (name, counts) in &entries.keys {
            counts.set_quota(config.keys.get(&**name).map(|key| key.quota.clone()).unwrap_or_default());
        }
        entries.keys.retain(|_, key| !key.can_be_forgotten());
    }

    /// Shares rates and budgets with the other replicas from now on. It returns once Valkey has answered or failed, so
    /// that a new replica does not take a spent budget for a whole one.
    pub async fn share_through(&self, share: Share) {
        link::start(share, self.table.clone()).await;
    }

    /// Returns `None` for a caller without limits.
    pub fn key_of(&self, caller: Caller) -> Option<Arc<LimitedKey>> {
        if caller.key?.quota.is_limited() { self.table.get(caller.name?) } else { None }
    }

    /// Returns `None` for a key without limits, of which nothing is counted.
    pub fn status(&self, name: &str) -> Option<KeyStatus> {
        self.table.get(name)?.status()
    }

    /// Saves the use of tokens after the last request. It blocks until that is on disk.
    pub fn close(&self) {
        self.table.context.outbox.leave();
        if let Some(Some(saver)) = self.saver.get() {
            saver.flush();
        }
    }
}

impl KeyTable {
    fn get(&self, name: &str) -> Option<Arc<LimitedKey>> {
        lock(&self.entries).keys.get(name).cloned()
    }

    fn all(&self) -> Vec<Arc<LimitedKey>> {
        lock(&self.entries).keys.values().cloned().collect()
    }

    /// Has each key take its part of its limits. Returns between how many replicas they are split.
    fn split(&self) -> u32 {
        let mut entries = lock(&self.entries);
        let known = entries.replicas.max(1);
        let replicas = *entries.split_between.get_or_insert(known);
        for key in entries.keys.values() {
            key.with_account(|account, quota, now| account.split(quota, replicas, now.time));
        }
        replicas
    }

    fn rejoin(&self) {
        let mut entries = lock(&self.entries);
        if entries.split_between.take().is_some() {
            for key in entries.keys.values() {
                key.with_account(|account, _, _| account.rejoin());
            }
        }
    }
}

impl Entries {
    /// Returns the key of this name, which is added without limits if it is new.
    fn key(&mut self, name: &str, context: &Arc<Context>) -> &Arc<LimitedKey> {
        self.keys.entry(name.into()).or_insert_with_key(|name| {
            let key = LimitedKey::new(name.clone(), context.clone());
            if let Some(replicas) = self.split_between {
                key.with_account(|account, quota, now| account.split(quota, replicas, now.time));
            }
            key.into()
        })
    }
}

impl Context {
    fn now(&self) -> Now {
        Now { time: Timestamp::now(), uptime: self.services.uptime() }
    }
}
