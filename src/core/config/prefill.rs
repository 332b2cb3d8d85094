//! Pairs of pools, of which one prefills and the other decodes.

use std::collections::BTreeMap;

use super::Pool;
use super::error::BuildError;
use super::raw::{Named, RawPool};
use super::read::{defined_name, positive_count};
use crate::core::engine::Pairing;

pub const DEFAULT_PREFILL_MIN_TOKENS: u32 = 256;

/// Where a decode pool's prompts are prefilled.
#[derive(Clone, Debug, PartialEq)]
pub struct PrefillSide {
    pub pool: String,
    /// With fewer uncached tokens, a transfer costs more than it saves.
    pub min_tokens: u32,
}

/// Gives each pool its role.
pub(super) fn pair_pools(raw: &Named<RawPool>, pools: &mut BTreeMap<String, Pool>) -> Result<(), BuildError> {
    for (name, own) in raw {
        let Some(other) = &own.prefill else {
            match &own.prefill_min_tokens {
                Some(tokens) => {
                    return Err(BuildError::at(tokens, "prefill_min_tokens needs prefill = \"POOL\""));
                }
                None => continue,
            }
        };
        let pool = defined_name("pool", other, pools)?;
        if let Some(why) = why_no_pair(name.get_ref(), &pool, raw, pools) {
            return Err(BuildError::at(other, why));
        }
        let min_tokens = positive_count(&own.prefill_min_tokens)?.unwrap_or(DEFAULT_PREFILL_MIN_TOKENS);
        pools.entry(pool.clone()).and_modify(|pool| pool.is_prefill = true);
        pools
            .entry(name.get_ref().clone())
            .and_modify(|own| own.prefill = Some(PrefillSide { pool, min_tokens }));
    }
    Ok(())
}

/// Returns the pools that a request can be given to. A prefill pool gets requests only through its decode pools.
pub fn answering_pools(pools: &BTreeMap<String, Pool>) -> Vec<String> {
    pools.iter().filter(|(_, pool)| !pool.is_prefill).map(|(name, _)| name.clone()).collect()
}

fn why_no_pair(
    decode: &str,
    prefill: &str,
    raw: &Named<RawPool>,
    pools: &BTreeMap<String, Pool>,
) -> Option<String> {
    if decode == prefill {
        return Some(format!(
            "pool `{decode}` names itself; list the prefill workers in a pool of their own"
        ));
    }
    if raw.get(prefill).is_some_and(|pool| pool.prefill.is_some()) {
        return Some(format!("pool `{prefill}` has a `prefill` too, and a pool cannot be both sides"));
    }
    let family = |name: &str| Some(pools.get(name)?.engine.as_ref()?.family);
    match (family(decode), family(prefill)) {
        (Some(one), Some(other)) if one != other => Some(format!(
            "pool `{decode}` runs {one} and pool `{prefill}` runs {other}; a KV cache moves only between engines of one kind"
        )),
        (Some(family), _) | (_, Some(family)) if Pairing::default().protocol(family).is_none() => {
            Some(format!("only vLLM and SGLang have prefill and decode workers, and these run {family}"))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use crate::core::config::tests::parse;

    #[test]
    fn a_pair_that_cannot_work_is_refused_with_its_cause() {
        for (decode, prefill, cause) in [
            ("prefill = 'd'", "", "names itself"),
            ("prefill = 'q'", "", "unknown pool `q`"),
            ("prefill = 'p'", "prefill = 'd'", "cannot be both sides"),
            ("prefill = 'p'\nengine = 'vllm'", "engine = 'sglang'", "runs vllm and pool `p` runs sglang"),
            ("prefill = 'p'", "engine = 'openai'", "only vLLM and SGLang"),
            ("prefill_min_tokens = 9", "", "needs prefill"),
            ("prefill = 'p'", "[models.m]\npool = 'p'", "only prefills"),
        ] {
            let text =
                format!("[pools.d]\nbackends = ['d:1']\n{decode}\n[pools.p]\nbackends = ['p:1']\n{prefill}");
            let message = parse(&text).unwrap_err().message;
            assert!(message.contains(cause), "{message}");
        }
    }
}
