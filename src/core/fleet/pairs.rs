//! Whether a decode pool's prefill workers fit it. `serve` and `check --live` share this.

use std::collections::BTreeSet;

use super::{BackendGroup, BackendInfo, FleetView};
use crate::core::drift::join;
use crate::core::engine::{EngineFamily, Param, Protocol, Role, Setting};

/// The workers of one pool that are up.
struct Side<'f> {
    pool: &'f str,
    role: Role,
    workers: Vec<&'f BackendInfo>,
}

impl FleetView {
    /// Returns the pool without which this group's decode workers cannot answer, if there is one.
    pub fn needed_prefill_pool(&self, group: &BackendGroup) -> Option<&str> {
        let side = self.config().prefill_side(&group.pool)?;
        group.meets_in_rooms().then_some(&side.pool)
    }

    /// Says why this pool's workers cannot work with their prefill workers, or without any, as far as those that are up show.
    pub fn pair_misfit(&self, pool: &str) -> Option<String> {
        let decode = self.side(pool, Role::Decode);
        let Some(side) = self.config().prefill_side(pool) else {
            return decode.lone_role().filter(|_| !self.active.only_prefills(pool));
        };
        let prefill = self.side(&side.pool, Role::Prefill);
        let mut misfits = BTreeSet::from_iter(decode.wrong_workers().chain(prefill.wrong_workers()));
        if misfits.is_empty() && !prefill.workers.is_empty() {
            misfits.extend(other_transport(&decode, &prefill));
            misfits.extend(missing_models(&decode, &prefill));
            misfits.extend(shorter_context(&decode, &prefill));
            misfits.extend(other_blocks(&decode, &prefill));
            misfits.extend(decode.unknown_defaults());
        }
        join(misfits.into_iter())
    }

    fn side<'f>(&'f self, pool: &'f str, role: Role) -> Side<'f> {
        let up = self.backends_in(pool).filter(|backend| backend.status.is_up);
        Side { pool, role, workers: up.filter_map(|backend| backend.info.as_deref()).collect() }
    }
}

impl BackendGroup {
    pub fn meets_in_rooms(&self) -> bool {
        self.profile.as_ref().is_some_and(|profile| profile.settings.protocol() == Some(Protocol::Room))
    }

    pub fn role(&self) -> Option<Role> {
        self.profile.as_ref()?.settings.pairing.role
    }
}

impl<'f> Side<'f> {
    fn all<T: Ord>(&self, of: impl Fn(&'f BackendInfo) -> Option<T>) -> BTreeSet<T> {
        self.workers.iter().copied().filter_map(of).collect()
    }

    /// A worker of SGLang refuses a request that has no other leg.
    fn lone_role(&self) -> Option<String> {
        let in_rooms = self.workers.iter().filter(|it| it.settings().protocol() == Some(Protocol::Room));
        let role = in_rooms.filter_map(|worker| worker.settings().pairing.role).next()?;
        Some(format!(
            "it has {role} workers, which cannot answer alone: give each role a pool, and the decode pool prefill = \"POOL\""
        ))
    }

    fn wrong_workers(&self) -> impl Iterator<Item = String> {
        let pool = self.pool;
        self.workers.iter().filter_map(move |worker| {
            let (pairing, family) = (&worker.settings().pairing, worker.running.family);
            match (pairing.role, worker.settings().protocol(), &pairing.connector) {
                (Some(role), ..) if role != self.role => Some(format!(
                    "pool `{pool}` is the {} side, and has {role} workers: change their {}",
                    self.role,
                    if family == EngineFamily::Sglang {
                        "--disaggregation-mode"
                    } else {
                        "--kv-transfer-config"
                    }
                )),
                (_, Some(_), _) => None,
                (_, None, Some(name)) => {
                    Some(format!("pool `{pool}` runs the {name}, which the gateway does not support"))
                }
                (_, None, None) => {
                    Some(format!("pool `{pool}` runs {family}, and only vLLM and SGLang can be paired"))
                }
            }
        })
    }

    /// A default that is not known cannot be sent to the worker that samples the first token.
    fn unknown_defaults(&self) -> Option<String> {
        let unknown = self.all(|worker| {
            let settings = worker.settings();
            let chat = settings.chat().filter(|_| settings.protocol() == Some(Protocol::Room))?;
            settings
                .default(Param::Temperature, &chat.fields[Param::Temperature], false)
                .is_none()
                .then_some(())
        });
        (!unknown.is_empty()).then(|| {
            "its sampling defaults cannot be read, so its prefill workers may sample an answer's first token with other \
             values: set the pool's generation_config, and they are sent to both"
                .into()
        })
    }
}

fn other_transport(decode: &Side, prefill: &Side) -> Option<String> {
    let [own, other] = [decode, prefill].map(|side| side.all(|it| Some(it.running.family.to_string())));
    let describe = |own: BTreeSet<String>, other: BTreeSet<String>| {
        let is_alike = own.is_empty() || other.is_empty() || own.union(&other).count() == 1;
        let [own, other] = [own, other].map(|names| Vec::from_iter(names).join(" and "));
        (!is_alike)
            .then(|| format!("it runs {own}, and pool `{}` runs {other}: give both the same", prefill.pool))
    };
    describe(own, other).or_else(|| {
        // A vLLM whose metrics can be read, as its block size shows, would have NIXL's among them.
        let connector = |it: &BackendInfo| {
            it.settings()
                .pairing
                .connector
                .clone()
                .or_else(|| it.block_size().map(|_| "no NIXL connector".into()))
        };
        let [own, other] = [decode, prefill].map(|side| side.all(connector));
        describe(own, other)
    })
}

fn missing_models(decode: &Side, prefill: &Side) -> Vec<String> {
    let [own, other] = [decode, prefill]
        .map(|side| BTreeSet::from_iter(side.workers.iter().flat_map(|it| it.model_names())));
    let describe = |model| {
        format!("it has no prefill worker with the model `{model}`: load that in pool `{}`", prefill.pool)
    };
    own.difference(&other).map(describe).collect()
}

fn shorter_context(decode: &Side, prefill: &Side) -> Option<String> {
    let [own, other] = [decode, prefill].map(|side| side.all(|it| it.settings().context).pop_first());
    let (own, other) = own.zip(other).filter(|(own, other)| other < own)?;
    let flag = Setting::ContextLength.changed_by(decode.workers.first()?.running.family);
    Some(format!(
        "it takes prompts of {own} tokens, and pool `{}` refuses those over {other}: give both one {flag}",
        prefill.pool
    ))
}

fn other_blocks(decode: &Side, prefill: &Side) -> Option<String> {
    let family = decode.workers.first()?.running.family;
    let [own, other] = [decode, prefill].map(|side| side.all(BackendInfo::block_size));
    // vLLM can fill a larger block from smaller ones, but cannot split one.
    let fits =
        |own: u64, other: u64| own == other || family == EngineFamily::Vllm && own.is_multiple_of(other);
    let mut pairs = own.iter().flat_map(|&own| other.iter().map(move |&other| (own, other)));
    let (own, other) = pairs.find(|&(own, other)| !fits(own, other))?;
    Some(format!(
        "it has blocks of {own} tokens, and pool `{}` blocks of {other}: give both one {}",
        prefill.pool,
        Setting::BlockSize.changed_by(family)
    ))
}
