//! The digest by which records and replicas name a configuration. The same files must give the same digest in every
//! release, so the text that is hashed is spelt out here, and does not follow the names of our structs.

use super::Pool;
use crate::core::engine::{Defaults, KnownValue};

/// Returns the digest of the file's text, and of each pool's listed backends, declared defaults and expected weights.
pub(super) fn config_digest<'p>(text: &str, pools: impl Iterator<Item = &'p Pool>) -> String {
    let pools = join(pools.map(|pool| {
        let backends = join(pool.backends.iter().map(|url| format!("BaseUrl({:?})", url.as_str())));
        let weights = pool.expected_weights.as_ref().map_or(String::new(), |it| format!(", {}", it.id()));
        format!("([{backends}], {}{weights})", pool.declared.as_ref().map_or("None".into(), defaults_text))
    }));
    blake3::hash(format!("{text}[{pools}]").as_bytes()).to_hex()[..16].to_owned()
}

fn defaults_text(defaults: &Defaults) -> String {
    let values = join(defaults.0.iter().map(|(param, known)| match known {
        Some(KnownValue { value, evidence }) => {
            format!("{param:?}: Some(Known {{ value: {value:?}, evidence: {evidence:?} }})")
        }
        None => format!("{param:?}: None"),
    }));
    format!("Some(Defaults({{{values}}}))")
}

fn join(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
