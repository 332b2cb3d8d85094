//! Draws a schedule of arrivals, restarts, pauses, drains, failures and reloads from a seed.

use std::fmt::Write;
use std::time::Duration;

use fastrand::Rng;

use super::engines::{EngineSetup, Fault, Pause};
use super::harness::{Call, LONG_PROMPT, MEDIUM_PROMPT};

pub const HOSTS: [&str; 4] = ["h0", "h1", "h2", "h3"];
/// No engine ever runs on this host.
const EMPTY_HOST: &str = "empty";
/// The key `second` forces this seed.
pub const SECOND_KEYS_SEED: u64 = 7;
const STEPS: usize = 16;

#[derive(Debug)]
pub struct Schedule {
    /// There is one for each of [`HOSTS`].
    pub engines: [EngineSetup; 4],
    pub config: ConfigSetup,
    /// Each step comes after its pause, and does not wait for the steps before it to end.
    pub steps: Vec<(Duration, Step)>,
}

#[derive(Debug)]
pub enum Step {
    Call(Call),
    Restart { host: &'static str, downtime: Duration, setup: EngineSetup },
    Freeze { host: &'static str, time: Duration },
    Pause { hosts: Vec<&'static str>, pause: Pause, time: Duration },
    FailNextRequest { host: &'static str, fault: Fault },
    FailRequests { host: &'static str, status: u16, time: Duration },
    Drain { host: &'static str, time: Duration },
    Reload(ConfigSetup),
}

/// A configuration with the models `m` and `n`, which the engines call `alpha` and `beta`.
#[derive(Clone, Debug)]
pub struct ConfigSetup {
    pub pool_a: Vec<&'static str>,
    pub pool_b: Vec<&'static str>,
    /// `m` has pool `a`, and `n` has pool `b`. With this, both have both, and the pools share a scheduler.
    pub joins_pools: bool,
    /// Both models force it. No two configurations of a schedule have the same, so it shows which one a request ran under.
    pub top_p: f64,
    /// The temperatures that the arms `x` and `y` of an experiment on `m` force.
    pub arms: Option<[f64; 2]>,
    /// Pool `a` expects a default that no engine has, and excludes the engines that differ.
    pub excludes_pool_a: bool,
    pub has_second_key: bool,
    pub is_invalid: bool,
    check_every: &'static str,
}

impl Schedule {
    pub fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let engines =
            ["alpha", "alpha", "beta", pick(rng, ["alpha", "beta"])].map(|model| engine(rng, model));
        let config = ConfigSetup::draw(rng, 0);
        let mut steps = Vec::new();
        for number in 1..=STEPS {
            let pause = millis(pick(rng, [0, 0, 1, 3, 30, 200, 700]));
            let host = pick(rng, HOSTS);
            let step = match rng.u8(..22) {
                0..11 => Step::Call(call(rng, number)),
                11..14 => {
                    let downtime = millis(pick(rng, [0, 5, 60, 400, 1500]));
                    let model = pick(rng, ["alpha", "beta"]);
                    Step::Restart { host, downtime, setup: engine(rng, model) }
                }
                14 if rng.u8(..3) == 0 => Step::Freeze { host, time: millis(pick(rng, [1500, 8000])) },
                14 | 15 => {
                    let cut = Fault::CutAfter(rng.usize(..3));
                    let fault =
                        pick(rng, [Fault::Status(500), Fault::Status(503), Fault::ErrorEvent, cut, cut]);
                    Step::FailNextRequest { host, fault }
                }
                16..18 => Step::Reload(ConfigSetup::draw(rng, number)),
                18..20 => Step::Reload(ConfigSetup::draw(rng, number).spoil(rng)),
                _ => Step::Pause {
                    hosts: if rng.u8(..3) == 0 { HOSTS.into() } else { vec![host] },
                    pause: pick(
                        rng,
                        [Pause::Refuses, Pause::Refuses, Pause::RefusesInOtherWords, Pause::Holds],
                    ),
                    time: millis(pick(rng, [5, 400, 1500, 7000])),
                },
            };
            steps.push((pause, step));
        }
        if rng.bool() {
            let (host, status) = (pick(rng, HOSTS), pick(rng, [400, 404, 429, 500]));
            let step = Step::FailRequests { host, status, time: millis(pick(rng, [400, 7000])) };
            steps.insert(rng.usize(..STEPS / 2), (Duration::ZERO, step));
        }
        if rng.u8(..3) == 0 {
            let step = Step::Drain { host: pick(rng, HOSTS), time: millis(pick(rng, [5, 400, 1500])) };
            steps.insert(rng.usize(..STEPS), (Duration::ZERO, step));
        }
        Self { engines, config, steps }
    }
}

impl ConfigSetup {
    fn draw(rng: &mut Rng, number: usize) -> Self {
        let layouts: [(&[&str], &[&str]); 5] = [
            (&["h0"], &["h2"]),
            (&["h1"], &["h2", "h3"]),
            (&["h0", "h1"], &["h2"]),
            (&["h0", "h1"], &["h2", "h3"]),
            (&["h0", "h3"], &["h1", "h2"]),
        ];
        let (pool_a, pool_b) = pick(rng, layouts);
        Self {
            pool_a: pool_a.into(),
            pool_b: pool_b.into(),
            joins_pools: rng.u8(..3) == 0,
            top_p: (50 + number) as f64 / 100.0,
            arms: pick(rng, [None, None, Some([0.7, 0.2]), Some([0.3, 0.9])]),
            excludes_pool_a: false,
            has_second_key: rng.u8(..8) > 0,
            is_invalid: false,
            check_every: pick(rng, ["5s", "5s", "20s"]),
        }
    }

    /// Adds a reason to refuse the configuration. Some of those hold only while the engines are up.
    fn spoil(mut self, rng: &mut Rng) -> Self {
        self.excludes_pool_a = rng.bool();
        match rng.u8(..4) {
            0 => self.is_invalid = true,
            1 => self.arms = Some([0.5, 0.5]),
            _ => self.pool_b = vec![EMPTY_HOST],
        }
        self
    }

    pub fn toml(&self) -> String {
        let Self { pool_a, pool_b, top_p, check_every, .. } = self;
        let mut text = String::from("[queue]\nmax_wait = '2s'\nmax_requests = 3\nkeep_alive = '900ms'\n");
        text += "[keys.first]\nsecrets = ['env:first']\n";
        if self.has_second_key {
            writeln!(text, "[keys.second]\nsecrets = ['env:second']\nforce.seed = {SECOND_KEYS_SEED}")
                .unwrap();
        }
        writeln!(text, "[pools.b]\nbackends = {pool_b:?}\nconfirm = 0.2").unwrap();
        writeln!(text, "[pools.a]\nbackends = {pool_a:?}\ncheck_every = '{check_every}'").unwrap();
        if self.excludes_pool_a {
            text += "exclude_drifted = true\nexpect.defaults.temperature = 0.01\n";
        }
        for model in ["m", "n"] {
            let (pools, served) = (self.pools_of(model), served_name(model));
            writeln!(
                text,
                "[models.{model}]\npool = {pools:?}\nserved_as = '{served}'\nforce.top_p = {top_p}"
            )
            .unwrap();
        }
        if let Some([x, y]) = self.arms {
            text += "[experiments.e]\nmodels = ['m']\nunit = ['header:x-request-id']\n";
            writeln!(text, "arms.x.force.temperature = {x}\narms.y.force.temperature = {y}").unwrap();
        }
        if self.is_invalid {
            text += "[no_such_table]\n";
        }
        text
    }

    pub fn pools_of(&self, model: &str) -> &'static [&'static str] {
        match model {
            _ if self.joins_pools => &["a", "b"],
            "m" => &["a"],
            _ => &["b"],
        }
    }

    /// Returns the pool of `host`, unless that excludes it.
    pub fn pool_of(&self, host: &str) -> Option<&'static str> {
        if self.pool_a.contains(&host) && !self.excludes_pool_a {
            return Some("a");
        }
        self.pool_b.contains(&host).then_some("b")
    }

    pub fn routes_to(&self, host: &str, model: &str) -> bool {
        self.pool_of(host).is_some_and(|pool| self.pools_of(model).contains(&pool))
    }
}

pub fn served_name(model: &str) -> &'static str {
    if model == "m" { "alpha" } else { "beta" }
}

fn engine(rng: &mut Rng, model: &'static str) -> EngineSetup {
    EngineSetup {
        is_sglang: false,
        model,
        // Where there is only one model, the gateway leaves a name that was never listed to the engine.
        second_model: Some("spare"),
        default_temperature: pick(rng, [0.6, 1.0, 1.3]),
        prefill_time: millis(pick(rng, [20, 600, 1200, 2500])),
    }
}

fn call(rng: &mut Rng, number: usize) -> Call {
    let mut call = Call {
        model: pick(rng, ["m", "m", "m", "n"]),
        key: Some(pick(rng, ["first", "second"])),
        temperature: pick(rng, [None, None, Some(1.5)]),
        streams: rng.u8(..4) > 0,
        prompt_bytes: pick(rng, [LONG_PROMPT, LONG_PROMPT, MEDIUM_PROMPT, 50]),
        ..Call::new(&format!("r{number}"))
    };
    if rng.u8(..4) == 0 {
        call.hangs_up_after = millis(pick(rng, [0, 1, 3, 70, 650, 1250]));
    }
    call
}

fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}
