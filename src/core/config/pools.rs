//! The `[pools]` tables, and the pool that `--backend` makes.

use std::collections::BTreeMap;
use std::time::Duration;

use http::HeaderValue;

use super::error::Fault;
use super::file::{self, File, Text};
use super::read::{each, list, optional};
use super::secret::secret;
use super::{BaseUrl, Discovery, Outside, Overrides, Pool, quantity};
use crate::core::engine::Defaults;

const FLAG_POOL: &str = "default";
const CHECK_EVERY: Duration = Duration::from_secs(5);
const CHECK_AT_MOST_EVERY: Duration = Duration::from_millis(50);
const CONFIRM: f64 = 0.01;

pub(super) fn build(
    file: &File,
    outside: &Outside,
    flags: &Overrides,
) -> Result<BTreeMap<String, Pool>, Fault> {
    let mut pools =
        each(&file.pools, |name, given| one_source(name, given).and_then(|()| pool(given, outside)))?;
    if !flags.backends.is_empty() {
        let pool = pools.entry(FLAG_POOL.into()).or_insert(pool(&file::Pool::default(), outside)?);
        (pool.backends, pool.discovery) = (flags.backends.clone(), None);
    }
    let mut seen = BTreeMap::new();
    for (name, pool) in &pools {
        let place = file.pools.get_key_value(name.as_str()).map(|(place, _)| place);
        let fault =
            |message: String| place.map_or(Fault::anywhere(&message), |place| Fault::at(place, &message));
        if pool.backends.is_empty() && pool.discovery.is_none() {
            return Err(fault(format!(
                "pool `{name}` has no backends; write backends = [\"http://gpu-1:8000\"], or give dns or kubernetes"
            )));
        }
        for url in &pool.backends {
            if let Some(other) = seen.insert(url.as_str(), name) {
                return Err(fault(format!("{url} is listed twice, in pool `{other}` and in pool `{name}`")));
            }
        }
    }
    Ok(pools)
}

fn one_source(name: &Text, given: &file::Pool) -> Result<(), Fault> {
    let sources = [!given.backends.is_empty(), given.dns.is_some(), given.kubernetes.is_some()];
    match sources.iter().filter(|is_given| **is_given).count() {
        0 | 1 => Ok(()),
        _ => Err(Fault::at(name, format!("pool `{name}` takes only one of backends, dns and kubernetes"))),
    }
}

fn pool(given: &file::Pool, outside: &Outside) -> Result<Pool, Fault> {
    if let Some(share) = given.confirm.as_ref().filter(|share| !(0.0..=1.0).contains(share.get_ref())) {
        return Err(Fault::at(share, "confirm is a share of requests, from 0 to 1"));
    }
    let expect = given.expect.build()?;
    let exclude = given.exclude_drifted.as_ref().filter(|exclude| *exclude.get_ref());
    if let Some(exclude) = exclude.filter(|_| expect.is_empty()) {
        return Err(Fault::at(exclude, "exclude_drifted goes by the pool's expect table, and there is none"));
    }
    Ok(Pool {
        expect,
        exclude_drifted: exclude.is_some(),
        shared: given.shared,
        backends: list(&given.backends, |url| url.parse::<BaseUrl>().map_err(|error| error.to_string()))?,
        discovery: match &given.kubernetes {
            Some(service) => Some(service.build()?),
            None => optional(&given.dns, Discovery::dns)?,
        },
        engine: optional(&given.engine, str::parse)?,
        declared: optional(&given.generation_config, |path| {
            Defaults::declared(&(outside.file)(&outside.folder.join(path))?)
                .map_err(|why| format!("{path}: {why}"))
        })?,
        authorization: optional(&given.api_key, |text| {
            let bearer = HeaderValue::try_from(format!("Bearer {}", secret(text, outside)?));
            let mut bearer = bearer.map_err(|_| "the key has characters that a header cannot hold")?;
            bearer.set_sensitive(true);
            Ok(bearer)
        })?,
        confirm: given.confirm.as_ref().map_or(CONFIRM, |share| *share.get_ref()),
        check_every: optional(&given.check_every, |text| quantity::time(text, CHECK_AT_MOST_EVERY))?
            .unwrap_or(CHECK_EVERY),
    })
}
