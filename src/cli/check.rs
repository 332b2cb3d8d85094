//! `tokenweir check`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::Serialize;
use serde_json::json;

use super::{Exit, Ran, block_on, files, print, printable};
use crate::core::config::{ANY_MODEL, Config, Model, Overrides, Pool, Switch, base_of};
use crate::core::experiment::{verify, verify_offline};
use crate::core::sampling::{RemarkCode, review};
use crate::proxy::backends::{BackendInfo, Member, discover, look, try_share};
use crate::proxy::net::HttpClient;

#[derive(clap::Args)]
pub struct Args {
    /// The configuration
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Also compare the running backends with it
    #[arg(long)]
    live: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Line {
    /// The pool, the backend or the model that it is about.
    about: String,
    code: &'static str,
    message: String,
}

/// Findings make the exit status 1; notes do not.
#[derive(Default)]
struct Report {
    findings: BTreeSet<Line>,
    notes: BTreeSet<Line>,
}

pub fn run(args: Args) -> Ran {
    let config = match files::load(Some(&args.config), &Overrides::default())? {
        Ok(config) => config,
        Err(error) => {
            if args.json {
                print(json!({"valid": false, "error": error}))?
            } else {
                eprintln!("{error}")
            }
            return Ok(Exit::Findings);
        }
    };
    block_on(async {
        let Report { findings, notes } = Report::of(&config, args.live).await;
        if args.json {
            print(
                json!({"valid": findings.iter().all(|line| line.code != "experiment_refused"), "config": config.digest, "findings": findings, "notes": notes}),
            )?;
        } else {
            for (kind, line) in
                notes.iter().map(|line| ("note", line)).chain(findings.iter().map(|line| ("finding", line)))
            {
                print(printable(&format!("{kind}: {}: {}", line.about, line.message)))?;
            }
            let counts = format!(
                "pools: {}, models: {}, keys: {}",
                config.pools.len(),
                config.models.len(),
                config.keys.len()
            );
            let backends = if args.live { "" } else { "; the backends were not asked (--live does)" };
            print(format_args!(
                "{}: {counts}, findings: {}{backends}",
                args.config.display(),
                findings.len()
            ))?;
        }
        Ok(if findings.is_empty() { Exit::Fine } else { Exit::Findings })
    })
}

impl Report {
    async fn of(config: &Config, live: bool) -> Self {
        let mut report = Self::default();
        report.on_file(config);
        if let Some(share) = config.share.as_ref().filter(|_| live)
            && let Err(why) = try_share(share).await
        {
            report.find("share".into(), "share_down", why);
        }
        let (client, mut seen) = (HttpClient::under(config), Vec::new());
        // An entry's own name is judged with its pool.
        let covered = config.experiments.iter().flat_map(|experiment| experiment.models(&config.models));
        let is_passed_on =
            |(name, model): &(&str, &Model)| !config.models.contains_key(*name) && model.served_as.is_none();
        let of_arms = config
            .experiments
            .iter()
            .flat_map(|experiment| &experiment.arms)
            .filter_map(|arm| arm.served_as.as_deref());
        let mut unlisted =
            BTreeSet::from_iter(covered.filter(is_passed_on).map(|(name, _)| name).chain(of_arms));
        for (name, pool) in &config.pools {
            if !live {
                report.on_pool(config, name, pool);
                continue;
            }
            let members = match &pool.discovery {
                Some(discovery) => discover(discovery).await.unwrap_or_else(|(code, message)| {
                    report.find(format!("pool `{name}`"), code.into(), message);
                    Vec::new()
                }),
                None => pool.backends.iter().map(Member::at).collect(),
            };
            let mut up = Vec::new();
            for Member { name, url } in &members {
                match look(&client, url, pool, None).await {
                    Ok(looked) => up.push((name.as_str(), looked)),
                    Err(error) => report.find(name.clone(), "backend_down", error.to_string()),
                }
            }
            let up: Vec<_> = up.iter().map(|(url, looked)| (*url, looked)).collect();
            up.iter().for_each(|&(url, looked)| report.on_backend(config, name, url, looked, &up));
            unlisted.retain(|model| up.iter().all(|(_, looked)| !looked.may_serve(model)));
            let serving = up.iter().filter(|(_, looked)| !looked.is_excluded_from(pool));
            seen.extend(serving.map(|(_, looked)| (name, looked.served())));
        }
        for model in unlisted.iter().filter(|_| live) {
            report.note(
                "experiments".into(),
                "model_not_listed",
                format!("no backend lists `{model}`; check their models and served_as"),
            );
        }
        let known = |pool: &str| {
            seen.iter().filter(|(name, _)| *name == pool).map(|(_, known)| known.clone()).collect()
        };
        for trouble in if live { verify(config, known) } else { verify_offline(config) } {
            match trouble.fatal {
                true => report.find("experiments".into(), "experiment_refused", trouble.to_string()),
                false => report.note("experiments".into(), "not_enrolled", trouble.to_string()),
            }
        }
        report
    }

    fn note(&mut self, about: String, code: &'static str, message: impl Into<String>) {
        self.notes.insert(Line { about, code, message: message.into() });
    }

    fn find(&mut self, about: String, code: &'static str, message: impl Into<String>) {
        self.findings.insert(Line { about, code, message: message.into() });
    }

    fn on_file(&mut self, config: &Config) {
        if config.pools.is_empty() {
            self.note("pools".into(), "no_backends", "there are none, so `serve` needs --backend");
        }
        if let Some(why) = config.tls.expired(jiff::Timestamp::now()) {
            self.find("tls".into(), "certificate_expired", why);
        }
        if config.share.is_some() && config.audit.key.is_none() {
            self.note(
                "share".into(),
                "no_audit_secret",
                "replicas' digests match only with one audit.secret, or one audit folder",
            );
        }
        for path in &config.pass_paths {
            self.note(path.clone(), "ungoverned", "no rule applies on this path");
        }
        for (name, model) in &config.models {
            let about = || format!("model `{name}`");
            if let Some(preset) = model.preset {
                self.note(about(), "preset", format!("its preset is for {}", preset.origin));
            } else if model.switch == Some(Switch::usual()) {
                self.note(about(), "switch_assumed", "its switch is taken to be enable_thinking, with no default; `preset` or `switch` says otherwise");
            }
            if let Some(base) = base_of(name).filter(|base| config.models.contains_key(*base)) {
                self.note(
                    about(),
                    "own_entry",
                    format!("it has an entry of its own, so the rules of `{base}` do not apply to it"),
                );
            }
            if let Some(served) = model
                .served_as
                .as_ref()
                .filter(|served| config.model(served).is_some_and(|(entry, _)| entry == ANY_MODEL))
            {
                self.note(
                    about(),
                    "reachable_unruled",
                    format!("clients that ask for `{served}` get it under the rules of \"*\" instead"),
                );
            }
        }
    }

    fn on_pool(&mut self, config: &Config, name: &str, pool: &Pool) {
        let families = if pool.engine.is_some() { &Pool::ASSUMED[..1] } else { &Pool::ASSUMED };
        for settings in families.iter().map(|&family| pool.assumed(family)) {
            let engine = &settings.dialect.engine;
            let about = || {
                format!("pool `{name}`, {} {engine}", if pool.engine.is_some() { "on" } else { "if it runs" })
            };
            if let Some(newest) = settings.dialect.untested {
                self.note(
                    about(),
                    "untested_version",
                    format!("the newest version that we have tested is {newest}"),
                );
            }
            for remark in review(config, name, &settings) {
                // Of an engine that can reveal its defaults, only a live look shows whether it does.
                match remark.code == RemarkCode::ClampUnchecked
                    && pool.engine.is_some()
                    && !engine.family.reveals_defaults()
                {
                    true => self.find(about(), remark.code.into(), remark.message),
                    false => self.note(about(), remark.code.into(), remark.message),
                }
            }
        }
    }

    fn on_backend(
        &mut self,
        config: &Config,
        pool: &str,
        url: &str,
        seen: &BackendInfo,
        up: &[(&str, &BackendInfo)],
    ) {
        let listed = seen.models.as_deref().unwrap_or_default();
        self.note(
            url.to_string(),
            "backend_up",
            format!("{} serves {}", seen.settings.dialect.engine, listed.join(", ")),
        );
        let found: Vec<_> = seen
            .findings(config, pool, up)
            .into_iter()
            .filter_map(|(code, message)| Some((<&str>::from(code), message?)))
            .collect();
        for remark in review(config, pool, &seen.settings)
            .into_iter()
            .filter(|remark| found.iter().all(|found| found.0 != <&str>::from(remark.code)))
        {
            self.note(format!("pool `{pool}`"), remark.code.into(), remark.message);
        }
        found.into_iter().for_each(|(code, message)| self.find(url.to_string(), code, message));
        for (name, model) in
            config.models.iter().filter(|(name, model)| *name != ANY_MODEL && model.pools == [pool])
        {
            let served = model.served_as.as_ref().unwrap_or(name);
            if seen.models.is_some() && !listed.contains(served) {
                self.note(
                    url.to_string(),
                    "model_not_listed",
                    format!("it does not list `{served}`; check model `{name}`'s served_as"),
                );
            }
        }
    }
}
