//! Judges the history of a schedule. It compares each record with what the client asked for and saw, and with what the
//! engines received and ran, and uses none of the gateway's own logic for that.

use serde_json::Value;

use super::engines::Delivery;
use super::schedule::{ConfigSetup, SECOND_KEYS_SEED, served_name};
use super::simulation::{ConfigPeriod, Exchange, History};

macro_rules! require {
    ($holds:expr, $($why:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($why)+));
        }
    };
}

/// Something that some schedule must contain, or the checks of it would prove nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray)]
pub enum Case {
    Served,
    ServedAfterWaiting,
    ServedByARetry,
    ServedUnderALaterConfiguration,
    ServedByARestartedEngine,
    ServedInAnArm,
    ServedAfterAPause,
    ServedAfterASuspectReply,
    ServedAfterAnEarlyHead,
    FailedAfterAnEarlyHead,
    DefaultStated,
    HungUpInTheQueue,
    HungUpOnAnEngine,
    Shed,
    Truncated,
    NoBackend,
    Confirmed,
    RefusedReload,
}

/// One request, with all that is known of it.
struct Trial<'h> {
    history: &'h History,
    exchange: &'h Exchange,
    record: &'h Value,
    /// The configuration that the record names.
    config: &'h ConfigPeriod,
    deliveries: Vec<&'h Delivery>,
}

/// Returns the cases that the schedule contained, or the first thing that is wrong with it.
pub fn judge(history: &History) -> Result<Vec<Case>, String> {
    require!(history.leaked == 0, "{} leases or places in the queue were never given back", history.leaked);
    let mut cases = vec![Case::RefusedReload; history.refused_reloads];
    for exchange in &history.exchanges {
        let id = exchange.call.id.as_str();
        let records: Vec<_> = history.entries.iter().filter(|entry| entry["request_id"] == id).collect();
        require!(records.len() == 1, "{id} has {} records", records.len());
        let record = records[0];
        let deliveries: Vec<_> = history.deliveries.iter().filter(|sent| sent.request_id == id).collect();
        let with_context = |why| format!("{id}: {why}\n{exchange:?}\n{deliveries:?}\n{record}");
        let config = configs_during(history, exchange).find(|config| record["config"] == *config.digest);
        let config = config.ok_or_else(|| with_context("its configuration was not in force".into()))?;
        let trial = Trial { history, exchange, record, config, deliveries: deliveries.clone() };
        trial.check().map_err(with_context)?;
        cases.extend(trial.cases());
    }
    Ok(cases)
}

/// Returns the configurations that were in force at some moment of the exchange.
fn configs_during<'h>(history: &'h History, exchange: &Exchange) -> impl Iterator<Item = &'h ConfigPeriod> {
    let first = history.configs.iter().rposition(|config| config.since < exchange.began).unwrap_or(0);
    let last = history.configs.iter().rposition(|config| config.since <= exchange.ended).unwrap();
    history.configs[first..=last].iter()
}

impl Trial<'_> {
    fn check(&self) -> Result<(), String> {
        self.check_client_view()?;
        self.check_attempts()?;
        self.check_availability()?;
        self.check_pause_is_hidden()?;
        match self.deliveries.last() {
            Some(last) => {
                self.check_sent(last)?;
                self.check_rules(last, &self.config.setup)?;
                self.check_effective(last)
            }
            None => self.check_nothing_sent(),
        }
    }

    fn check_client_view(&self) -> Result<(), String> {
        let Exchange { call, view, .. } = self.exchange;
        let record = self.record;
        require!(record["status"].as_u64() == view.status.map(u64::from), "the client saw another status");
        if !view.hung_up {
            let is_whole = view.status == Some(200) && !view.was_cut && !view.body.contains("\"error\"");
            require!(self.is_served() == is_whole, "the client saw another outcome");
        }
        if view.status.is_some() {
            require!(view.header("x-tokenweir-id") == record["id"].as_str(), "the client got another id");
            let arm = self.arm().map(|arm| format!("e={arm}"));
            // An early head names the arm that the request runs in, if it runs.
            let never_ran = self.has_early_head() && self.deliveries.is_empty();
            require!(
                never_ran || view.header("x-tokenweir-arm") == arm.as_deref(),
                "the client was told another arm"
            );
            let has_comments = view.body.starts_with(": keep-alive");
            require!(!has_comments || call.streams, "it is no stream, and got comments");
            require!(view.hung_up || has_comments == self.has_early_head(), "it had another head");
        }
        // The body of a caller that arrives without a valid key is never read.
        if record["error"]["code"] != "invalid_key" || record.get("queue_ms").is_some() {
            require!(
                self.param("temperature", "requested") == call.temperature,
                "it asked for another value"
            );
            require!(record["key"].as_str() == call.key, "it had another key");
            require!(record["model"] == call.model, "it named another model");
        }
        Ok(())
    }

    /// An attempt may end before anything is sent, but nothing is sent without an attempt.
    fn check_attempts(&self) -> Result<(), String> {
        let mut attempts = self.attempts().iter();
        for Delivery { host, engine, body, .. } in &self.deliveries {
            require!(attempts.any(|attempt| is_host(&attempt["backend"], host)), "no attempt names {host}");
            if let Some(engine) = engine {
                require!(body["model"] == engine.model, "it went to an engine that serves {}", engine.model);
            }
        }
        Ok(())
    }

    /// A request is not turned away for want of a backend while one that it has not tried has been healthy all along.
    fn check_availability(&self) -> Result<(), String> {
        let model = self.exchange.call.model;
        if !["no_backend", "unknown_model"]
            .contains(&self.record["error"]["code"].as_str().unwrap_or_default())
        {
            return Ok(());
        }
        if self.record["error"]["message"].as_str().unwrap().contains("experiments have changed") {
            require!(self.has_early_head(), "it was held to an arm that it had not been told");
            require!(configs_during(self.history, self.exchange).count() > 1, "no experiment had changed");
            return Ok(());
        }
        for (host, (engine, steady_until)) in &self.history.first_engines {
            let mut configs = configs_during(self.history, self.exchange);
            let could_serve = engine.model == served_name(model)
                && *steady_until > self.exchange.ended
                && self.deliveries.iter().all(|delivery| delivery.host != *host)
                && configs.all(|config| config.setup.routes_to(host, model));
            require!(!could_serve, "it was turned away, though {host} could have served it");
        }
        Ok(())
    }

    /// A client never gets a paused engine's refusal, unless something else has gone wrong too.
    fn check_pause_is_hidden(&self) -> Result<(), String> {
        let is_undisturbed = configs_during(self.history, self.exchange).count() == 1
            && self
                .history
                .first_engines
                .values()
                .all(|(_, steady_until)| *steady_until > self.exchange.ended)
            && self.attempts().iter().all(|attempt| attempt["error"] == "paused");
        require!(
            !(is_undisturbed && self.exchange.view.body.contains("Generation is paused")),
            "it failed for a pause"
        );
        Ok(())
    }

    fn check_nothing_sent(&self) -> Result<(), String> {
        require!(!self.is_served(), "it is recorded as served, but was never sent");
        for (name, param) in self.record["params"].as_object().into_iter().flatten() {
            require!(param.get("sent").or(param.get("effective")).is_none(), "{name} was never sent");
        }
        if let Some(pool) = self.record["pool"].as_str() {
            let mut configs = configs_during(self.history, self.exchange);
            let had_pool =
                configs.any(|config| config.setup.pools_of(self.exchange.call.model).contains(&pool));
            require!(had_pool, "it waited for another pool");
        }
        Ok(())
    }

    /// The record says what the engine received.
    fn check_sent(&self, Delivery { host, body, .. }: &Delivery) -> Result<(), String> {
        require!(is_host(&self.record["backend"], host), "it was last sent to {host}");
        require!(self.record["served_model"] == body["model"], "it was sent for another model");
        for name in ["temperature", "top_p", "seed"] {
            require!(self.param(name, "sent") == body[name].as_f64(), "another {name} was sent");
        }
        Ok(())
    }

    /// The engine received what the record's configuration and arm call for.
    fn check_rules(
        &self,
        Delivery { host, body, .. }: &Delivery,
        config: &ConfigSetup,
    ) -> Result<(), String> {
        let call = &self.exchange.call;
        let pool = self.record["pool"].as_str().unwrap_or_default();
        require!(config.pools_of(call.model).contains(&pool), "its model has no pool {pool}");
        // A backend that joins the pool may take a request that is already waiting.
        let mut configs = configs_during(self.history, self.exchange);
        require!(configs.any(|config| config.setup.pool_of(host) == Some(pool)), "{host} is not in its pool");
        require!(body["model"] == served_name(call.model), "it was sent for another model");
        require!(body["top_p"] == config.top_p, "it ran under another configuration");
        let is_second_key = call.key == Some("second");
        require!(config.has_second_key || !is_second_key, "its key had been revoked");
        require!(
            body["seed"].as_u64() == is_second_key.then_some(SECOND_KEYS_SEED),
            "it ran under another key"
        );
        let arms = if call.model == "m" { config.arms } else { None };
        let temperature = match (arms, self.arm()) {
            (Some([x, _]), Some("x")) => Some(x),
            (Some([_, y]), Some("y")) => Some(y),
            (Some([x, y]), None) if x == y => call.temperature,
            (None, None) => call.temperature,
            (_, arm) => {
                return Err(format!("the record has the arm {arm:?}, and its configuration has {arms:?}"));
            }
        };
        require!(
            body["temperature"].as_f64() == temperature,
            "the temperature should have been {temperature:?}"
        );
        Ok(())
    }

    /// What the record states as effective is what the engine ran. It may leave a default unknown.
    fn check_effective(&self, Delivery { engine, body, .. }: &Delivery) -> Result<(), String> {
        let ran = engine.map(|engine| engine.temperature_for(body));
        match self.param("temperature", "effective") {
            Some(stated) => {
                require!(ran == Some(stated), "the engine ran the temperature {ran:?}");
            }
            None => {
                require!(
                    !self.is_served() || body["temperature"].is_null(),
                    "a value that was sent is unknown"
                );
            }
        }
        if let Some(confirmation) = self.confirmation() {
            let confirmed = confirmation["params"]["temperature"]["effective"].as_f64();
            require!(confirmed == ran, "its confirmation has the temperature {confirmed:?}, but {ran:?} ran");
        }
        Ok(())
    }

    fn cases(&self) -> impl Iterator<Item = Case> {
        let record = self.record;
        let served = self.is_served();
        let hung_up = record["outcome"] == "client_closed";
        let is_restarted = |last: &&Delivery| last.engine != Some(self.history.first_engines[&*last.host].0);
        let cases = [
            (Case::Served, served),
            (Case::ServedAfterWaiting, served && record["route"]["queue_ms"].as_f64() > Some(0.0)),
            (Case::ServedByARetry, served && self.attempts().len() > 1),
            (Case::ServedUnderALaterConfiguration, served && self.config.since > self.exchange.began),
            (Case::ServedByARestartedEngine, served && self.deliveries.last().is_some_and(is_restarted)),
            (Case::ServedInAnArm, served && self.arm().is_some()),
            (Case::ServedAfterAPause, served && self.attempts().iter().any(|one| one["error"] == "paused")),
            (
                Case::ServedAfterASuspectReply,
                served && self.attempts().iter().any(|one| one["error"] == "suspect_reply"),
            ),
            (Case::ServedAfterAnEarlyHead, served && self.has_early_head()),
            (Case::FailedAfterAnEarlyHead, record["late_status"].as_u64() >= Some(400)),
            (Case::DefaultStated, record["params"]["temperature"]["evidence"] == "probed"),
            (Case::HungUpInTheQueue, hung_up && record["queue_ms"].as_f64() > Some(0.0)),
            (Case::HungUpOnAnEngine, hung_up && !self.deliveries.is_empty()),
            (Case::Shed, record["outcome"] == "shed"),
            (Case::Truncated, record["outcome"] == "truncated"),
            (Case::NoBackend, record["error"]["code"] == "no_backend"),
            (Case::Confirmed, self.confirmation().is_some()),
        ];
        cases.into_iter().filter_map(|(case, happened)| happened.then_some(case))
    }

    fn is_served(&self) -> bool {
        self.record["outcome"] == "ok"
    }

    fn has_early_head(&self) -> bool {
        self.record.get("late_status").is_some()
    }

    fn arm(&self) -> Option<&str> {
        self.record["experiments"]["e"]["arm"].as_str()
    }

    fn attempts(&self) -> &[Value] {
        self.record["attempts"].as_array().map_or(&[], Vec::as_slice)
    }

    fn confirmation(&self) -> Option<&Value> {
        let is_its_own = |entry: &&Value| entry["type"] == "confirmation" && entry["id"] == self.record["id"];
        self.history.entries.iter().find(is_its_own)
    }

    fn param(&self, name: &str, field: &str) -> Option<f64> {
        self.record["params"][name][field].as_f64()
    }
}

fn is_host(backend: &Value, host: &str) -> bool {
    backend.as_str().and_then(|url| url.strip_prefix("http://")) == Some(host)
}
