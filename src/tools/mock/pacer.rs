//! Runs the simulator's engine model against the wall clock, sped up. The model decides everything;
//! this module passes its events on to each job when they are due.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use super::job::MockJob;
use super::metrics::RankCounters;
use super::{MockOptions, cache};
use crate::tools::simulate::engine::{self, Engine, JobId, Stage};
use crate::tools::simulate::hardware::Hardware;

/// The tokens between a job's first and its last go out this often, on the wall clock.
const TICK: Duration = Duration::from_millis(100);

pub struct Pacer {
    speed: f64,
    block_size: usize,
    started: Instant,
    state: Mutex<PacerState>,
    /// Wakes [`Self::run`] when the model's next deadline may have moved.
    changed: Notify,
}

/// The places of a request's sequences in the model, where each is a job. Dropping it cancels them all.
pub struct JobHandle<'a> {
    pacer: &'a Pacer,
    ids: Range<JobId>,
    progress: watch::Receiver<Vec<JobProgress>>,
}

#[derive(Clone, Copy, Default)]
pub struct JobProgress {
    pub cached: usize,
    pub produced: usize,
}

struct PacerState {
    engine: Engine,
    /// The jobs that have neither finished nor been cancelled.
    open: HashMap<JobId, OpenJob>,
    next_id: JobId,
    counters: RankCounters,
    last_tick: Instant,
    generated_at_last_tick: usize,
}

struct OpenJob {
    job: engine::Job,
    is_admitted: bool,
    ends_at_limit: bool,
    /// The progress of all sequences of its request, of which it is number `index`.
    progress: watch::Sender<Vec<JobProgress>>,
    index: usize,
}

impl Pacer {
    pub fn new(options: &MockOptions, speed: f64) -> Self {
        let block_size = options.block_size();
        let started = Instant::now();
        let hardware = Hardware {
            cache_tokens: options.cache_tokens as u64,
            batch: options.max_num_seqs(),
            ..Hardware::H100_8B
        };
        let engine = Engine::new(hardware, to_u32(block_size));
        let state = PacerState {
            engine,
            open: HashMap::new(),
            next_id: 0,
            counters: RankCounters::default(),
            last_tick: started,
            generated_at_last_tick: 0,
        };
        Self { speed, block_size, started, state: Mutex::new(state), changed: Notify::new() }
    }

    /// Drives the model. It never returns.
    pub async fn run(&self) {
        loop {
            match self.catch_up() {
                Some(due) => timeout_at(due, self.changed.notified()).await.unwrap_or(()),
                None => self.changed.notified().await,
            }
        }
    }

    /// Queues `n` sequences for each prompt, in the order of the reply's choices. Each will generate `length`
    /// tokens. `ends_at_limit` says whether that is the token limit.
    pub fn submit(&self, job: &MockJob, length: usize, ends_at_limit: bool) -> JobHandle<'_> {
        let choices = job.prompts().flat_map(|prompt| {
            let blocks: Arc<[u64]> = cache::keys(&job.salt, prompt, self.block_size).into();
            std::iter::repeat_n((blocks, to_u32(prompt.len())), job.params.n as usize)
        });
        let sequences = Vec::from_iter(choices);
        let (sender, progress) = watch::channel(vec![JobProgress::default(); sequences.len()]);
        let mut state = self.state();
        let now = self.now();
        let is_prefilled = job.prefill_cached.is_some();
        let ids = state.next_id..state.next_id + sequences.len();
        state.next_id = ids.end;
        for (index, (blocks, prompt_tokens)) in sequences.into_iter().enumerate() {
            let id = ids.start + index;
            let job = engine::Job { id, blocks, prompt_tokens, output_tokens: to_u32(length), is_prefilled };
            state.engine.submit(now, job.clone());
            let open = OpenJob { job, is_admitted: false, ends_at_limit, progress: sender.clone(), index };
            state.open.insert(id, open);
        }
        self.changed.notify_one();
        JobHandle { pacer: self, ids, progress }
    }

    pub fn counters(&self) -> RankCounters {
        let PacerState { engine, open, counters, .. } = &*self.state();
        let uncached = |open: &OpenJob| {
            let job = &open.job;
            let progress = open.progress.borrow()[open.index];
            let found =
                || job.cached_tokens(engine.cache().depth(&job.blocks), to_u32(self.block_size)) as usize;
            let cached = if open.is_admitted { progress.cached } else { found() };
            (progress.produced == 0).then(|| job.prompt_tokens as usize - cached)
        };
        RankCounters {
            running_requests: engine.running(),
            waiting_requests: engine.waiting(),
            held_tokens: engine.cache().held() * self.block_size,
            pending_tokens: open.values().filter_map(uncached).sum(),
            throughput: if open.is_empty() { 0.0 } else { counters.throughput },
            ..*counters
        }
    }

    pub fn in_whole_blocks(&self, tokens: usize) -> usize {
        tokens - tokens % self.block_size
    }

    /// Delivers the events that are due, and returns the time at which more will be.
    fn catch_up(&self) -> Option<Instant> {
        let mut state = self.state();
        let now = self.now();
        let since_tick = state.last_tick.elapsed();
        while let Some(event) = state.engine.poll(now) {
            state.deliver(event);
        }
        if since_tick >= TICK {
            let PacerState { engine, open, counters, last_tick, generated_at_last_tick, .. } = &mut *state;
            for (id, produced) in engine.produced(now) {
                counters.generated_tokens += open.get(&id).map_or(0, |open| open.advance_to(produced));
            }
            counters.throughput = (counters.generated_tokens - *generated_at_last_tick) as f64
                / since_tick.as_secs_f64()
                / self.speed;
            *last_tick = Instant::now();
            *generated_at_last_tick = counters.generated_tokens;
        }
        let due = self.started + state.engine.deadline()?.div_f64(self.speed);
        Some(due.min(state.last_tick + TICK))
    }

    /// Returns the model's time. Call it under the lock, so that the model never sees it go back.
    fn now(&self) -> Duration {
        self.started.elapsed().mul_f64(self.speed)
    }

    fn state(&self) -> MutexGuard<'_, PacerState> {
        crate::core::sync::lock(&self.state)
    }
}

impl JobHandle<'_> {
    /// Waits until `find` finds something in the progress of the sequences. It must do so by their end.
    pub async fn wait_for<T>(&mut self, mut find: impl FnMut(&[JobProgress]) -> Option<T>) -> Option<T> {
        let mut found = None;
        let is_found = |progress: &Vec<JobProgress>| {
            found = find(progress);
            found.is_some()
        };
        self.progress.wait_for(is_found).await.ok();
        found
    }
}

impl Drop for JobHandle<'_> {
    fn drop(&mut self) {
        let mut state = self.pacer.state();
        // The last goes first, so that none is admitted to the place of another.
        for id in self.ids.clone().rev() {
            if state.open.remove(&id).is_some() {
                state.engine.cancel(self.pacer.now(), id);
                self.pacer.changed.notify_one();
            }
        }
    }
}

impl PacerState {
    fn deliver(&mut self, event: engine::Event) {
        let Some(open) = self.open.get_mut(&event.id) else { return };
        let counters = &mut self.counters;
        match event.stage {
            Stage::Admitted => {
                open.is_admitted = true;
                open.progress
                    .send_modify(|progress| progress[open.index].cached = event.cached_tokens as usize);
                // Only the worker that computes a prompt counts it, so that a fleet's sums are its hit ratio.
                if !open.job.is_prefilled {
                    counters.prompt_tokens += open.job.prompt_tokens as usize;
                    counters.cached_tokens += event.cached_tokens as usize;
                }
            }
            Stage::FirstToken => counters.generated_tokens += open.advance_to(1),
            Stage::Finished => {
                counters.generated_tokens += open.advance_to(open.job.output_tokens);
                if open.ends_at_limit {
                    counters.cut_off += 1;
                } else {
                    counters.stopped += 1;
                }
                self.open.remove(&event.id);
            }
        }
    }
}

impl OpenJob {
    /// Tells the job that it has `produced` tokens in all, and returns how many of them are new.
    fn advance_to(&self, produced: u32) -> usize {
        let new = (produced as usize).saturating_sub(self.progress.borrow()[self.index].produced);
        self.progress.send_modify(|progress| progress[self.index].produced += new);
        new
    }
}

/// Converts a count of tokens for the simulator. `MockOptions::check` makes sure that it fits.
fn to_u32(tokens: usize) -> u32 {
    tokens.try_into().unwrap_or(u32::MAX)
}
