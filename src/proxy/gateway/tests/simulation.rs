//! Plays seeded schedules against the gateway, and has [`super::oracle`] judge each.
//!
//! `TOKENWEIR_SEED=N` plays one schedule and prints all that happened. `TOKENWEIR_SCHEDULES=N` plays that many.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::Value;
use strum::VariantArray;
use tokio::time::{Instant, sleep};

use super::engines::{Delivery, EngineSetup, Engines, Fault};
use super::harness::{Call, ClientView, TestGateway, reload};
use super::oracle::{self, Case};
use super::schedule::{ConfigSetup, HOSTS, Schedule, Step};

const SCHEDULES: u64 = 1000;

/// All that happened in one schedule. Times count from the gateway's start.
#[derive(Debug, Default)]
pub struct History {
    /// The configurations that the gateway has taken up, in order.
    pub configs: Vec<ConfigPeriod>,
    pub refused_reloads: usize,
    /// The engines that ran from the start, each with the time of its first restart, freeze or drain.
    pub first_engines: BTreeMap<&'static str, (EngineSetup, Duration)>,
    pub exchanges: Vec<Exchange>,
    pub deliveries: Vec<Delivery>,
    pub entries: Vec<Value>,
    /// The leases and the places in the queue that were still taken after the last request.
    pub leaked: usize,
}

#[derive(Debug)]
pub struct ConfigPeriod {
    pub setup: ConfigSetup,
    pub digest: String,
    pub since: Duration,
}

#[derive(Debug)]
pub struct Exchange {
    pub call: Call,
    pub view: ClientView,
    pub began: Duration,
    pub ended: Duration,
}

struct Player {
    engines: Engines,
    test: TestGateway,
    started: Instant,
    history: RefCell<History>,
}

#[test]
fn each_request_has_one_record_and_it_says_what_the_engine_received_and_ran() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    if let Some(seed) = number("TOKENWEIR_SEED") {
        let history = play(seed);
        println!("{:#?}\n{}", Schedule::draw(seed), transcript(&history).join("\n"));
        return oracle::judge(&history).map(drop).unwrap_or_else(|why| panic!("{why}"));
    }
    let schedules = number("TOKENWEIR_SCHEDULES").unwrap_or(SCHEDULES);
    let threads = std::thread::available_parallelism().unwrap().get();
    let mut counts = BTreeMap::<_, u64>::new();
    std::thread::scope(|scope| {
        let share = |first| scope.spawn(move || judge_all((first..schedules).step_by(threads)));
        let shares: Vec<_> = (0..threads as u64).map(share).collect();
        for case in shares.into_iter().flat_map(|share| share.join().unwrap()) {
            *counts.entry(case).or_default() += 1;
        }
    });
    println!("{schedules} schedules: {counts:#?}");
    for case in Case::VARIANTS {
        assert!(counts.contains_key(case), "no schedule had {case:?}");
    }
}

#[test]
fn a_seed_repeats_its_schedule() {
    for seed in 0..20 {
        assert_eq!(transcript(&play(seed)), transcript(&play(seed)), "seed {seed}");
    }
}

fn judge_all(seeds: impl Iterator<Item = u64>) -> Vec<Case> {
    let mut cases = Vec::new();
    for seed in seeds {
        match oracle::judge(&play(seed)) {
            Ok(its_cases) => cases.extend(its_cases),
            Err(why) => panic!("{why}\nTo repeat: TOKENWEIR_SEED={seed} cargo test --lib simulation"),
        }
    }
    cases
}

fn play(seed: u64) -> History {
    // The gateway draws from this thread's generator, and the runtime has no other thread.
    fastrand::seed(seed);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(Player::play(Schedule::draw(seed)))
}

/// Returns the deliveries and the log's entries, without what comes from the wall clock.
fn transcript(history: &History) -> Vec<String> {
    let mut lines: Vec<_> = history.deliveries.iter().map(|delivery| format!("{delivery:?}")).collect();
    for entry in &history.entries {
        let mut entry = entry.as_object().unwrap().clone();
        entry.retain(|key, _| !["time", "since", "id", "message"].contains(&key.as_str()));
        lines.push(Value::Object(entry).to_string());
    }
    lines
}

impl Player {
    async fn play(schedule: Schedule) -> History {
        let engines = Engines::default();
        let mut history = History::default();
        for (host, setup) in HOSTS.into_iter().zip(schedule.engines) {
            engines.start(host, setup);
            history.first_engines.insert(host, (setup, Duration::MAX));
        }
        let test = TestGateway::start(&engines, &schedule.config.toml()).await;
        let player = Self { engines, test, started: Instant::now(), history: RefCell::new(history) };
        player.note_config(schedule.config);

        let mut at = Duration::ZERO;
        let steps = schedule.steps.into_iter().map(|(pause, step)| {
            at += pause;
            player.play_step(at, step)
        });
        join_all(steps).await;
        player.finish()
    }

    async fn play_step(&self, at: Duration, step: Step) {
        sleep(at).await;
        let gateway = &self.test.gateway;
        match step {
            Step::Call(call) => {
                let began = self.started.elapsed();
                let view = tokio::spawn(call.clone().send(gateway.clone())).await.unwrap();
                let exchange = Exchange { call, view, began, ended: self.started.elapsed() };
                self.history.borrow_mut().exchanges.push(exchange);
            }
            Step::Restart { host, downtime, setup } => {
                self.note_disturbance(host);
                self.engines.kill(host);
                sleep(downtime).await;
                self.engines.start(host, setup);
            }
            Step::Freeze { host, time } => {
                self.note_disturbance(host);
                self.engines.freeze(host, time);
            }
            // A pause is no disturbance: no request may be turned away for it.
            Step::Pause { hosts, pause, time } => {
                hosts.iter().for_each(|host| self.engines.pause(host, pause));
                sleep(time).await;
                hosts.iter().for_each(|host| self.engines.resume(host));
            }
            Step::FailNextRequest { host, fault } => self.engines.fail_next_request(host, fault),
            Step::FailRequests { host, status, time } => {
                self.engines.fail_requests(host, move |_, _| Some(Fault::Status(status)));
                sleep(time).await;
                self.engines.mend(host);
            }
            Step::Drain { host, time } => {
                self.note_disturbance(host);
                let name = format!("http://{host}");
                gateway.registry.set_draining(&name, true);
                sleep(time).await;
                gateway.registry.set_draining(&name, false);
            }
            Step::Reload(setup) => match reload(gateway, &setup.toml()).await {
                Ok(_) => self.note_config(setup),
                Err(_) => self.history.borrow_mut().refused_reloads += 1,
            },
        }
    }

    fn note_config(&self, setup: ConfigSetup) {
        let digest = self.test.gateway.config().digest.clone();
        self.history.borrow_mut().configs.push(ConfigPeriod { setup, digest, since: self.started.elapsed() });
    }

    fn note_disturbance(&self, host: &str) {
        let mut history = self.history.borrow_mut();
        let (_, steady_until) = history.first_engines.get_mut(host).unwrap();
        *steady_until = self.started.elapsed().min(*steady_until);
    }

    fn finish(self) -> History {
        let gateway = &self.test.gateway;
        let in_flight: usize =
            gateway.registry.snapshot().backends().iter().map(|backend| backend.in_flight()).sum();
        History {
            deliveries: self.engines.take_deliveries(),
            entries: self.test.take_entries(),
            leaked: in_flight + gateway.services.metrics.queue_requests.get() as usize,
            ..self.history.into_inner()
        }
    }
}
