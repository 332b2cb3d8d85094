//! The file as it is written. `flatten` and tagged enums would lose the positions of errors.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::{Spanned, Value};

use super::quantity::Amount;
use super::{Mode, Switch};

pub type Text = Spanned<String>;
pub type Named<T> = BTreeMap<Text, T>;

/// Declares a table that has the five verbs beside its own keys.
macro_rules! with_verbs {
    (pub struct $name:ident { $(pub $key:ident: $kind:ty,)* }) => {
        #[derive(Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $(pub $key: $kind,)*
            default: Named<Spanned<Value>>,
            force: Named<Spanned<Value>>,
            clamp: Named<Spanned<Value>>,
            allow: Named<Spanned<Value>>,
            forbid: Vec<Text>,
        }

        impl $name {
            pub fn verbs(&self) -> Verbs<'_> {
                let Self { default, force, clamp, allow, forbid, .. } = self;
                Verbs { default, force, clamp, allow, forbid }
            }
        }
    };
}

pub struct Verbs<'a> {
    pub default: &'a Named<Spanned<Value>>,
    pub force: &'a Named<Spanned<Value>>,
    pub clamp: &'a Named<Spanned<Value>>,
    pub allow: &'a Named<Spanned<Value>>,
    pub forbid: &'a [Text],
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub listen: Option<Text>,
    pub admin: Option<Text>,
    pub admin_token: Option<Text>,
    pub admin_hosts: Vec<Text>,
    pub(super) tls: super::tls::Written,
    pub strict: bool,
    pub anonymous: bool,
    pub pass_paths: Vec<Text>,
    pub pass_headers: Vec<Text>,
    pub(super) routing: super::routing::WrittenRouting,
    pub(super) queue: super::routing::WrittenQueue,
    pub(super) limits: super::limits::WrittenLimits,
    pub(super) deadlines: super::limits::WrittenDeadlines,
    pub(super) shutdown: super::limits::WrittenShutdown,
    pub(super) audit: super::audit::Written,
    pub traces: Traces,
    pub(super) share: Option<super::share::Written>,
    pub pools: Named<Pool>,
    pub models: Named<Model>,
    pub keys: Named<Key>,
    pub(super) experiments: Named<super::experiment::Written>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Traces {
    pub endpoint: Option<Text>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    pub backends: Vec<Text>,
    pub dns: Option<Text>,
    pub(super) kubernetes: Option<super::discovery::WrittenService>,
    pub engine: Option<Text>,
    pub generation_config: Option<Text>,
    pub api_key: Option<Text>,
    pub confirm: Option<Spanned<f64>>,
    pub check_every: Option<Amount>,
    pub(super) expect: super::expect::Written,
    pub exclude_drifted: Option<Spanned<bool>>,
    pub shared: bool,
}

with_verbs! {
    pub struct Model {
        pub pool: Option<Spanned<Value>>,
        pub served_as: Option<String>,
        pub preset: Option<Text>,
        pub mode: Option<Spanned<Mode>>,
        pub switch: Option<Spanned<Switch>>,
        pub strict: bool,
        pub thinking: Rules,
        pub non_thinking: Rules,
        pub shadow: Rules,
    }
}

with_verbs! {
    pub struct Key {
        pub secrets: Vec<Text>,
        pub models: Option<Vec<Text>>,
        pub strict: bool,
        pub exact: bool,
        pub concurrency: Option<Spanned<i64>>,
        pub rate: Option<Amount>,
        pub burst: Option<Spanned<i64>>,
    }
}

with_verbs! {
    pub struct Preset {
        pub checkpoints: String,
        pub source: String,
        pub read: String,
        pub switch: Option<Switch>,
        pub thinking: Rules,
        pub non_thinking: Rules,
    }
}

with_verbs! {
    pub struct Rules {}
}
