//! One engine, modelled on vLLM: first come first served, prefill in chunks beside decoding, and a
//! prefix cache in the memory that running requests leave. A request's whole output is reserved when it
//! is admitted, so nothing is preempted; output is not cached.
//!
//! It has no clock. Call `poll` at each `deadline` until it gives nothing. Time never goes back.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::cache::{BlockCache, CacheHold};
use super::hardware::Hardware;

/// The caller's name for a job. No two jobs in an engine may share one.
pub type JobId = usize;

/// One request, as an engine sees it.
#[derive(Clone, Debug)]
pub struct Job {
    pub id: JobId,
    /// The prompt's blocks, each hashed with all before it. The last may be partial, or left out.
    pub blocks: Arc<[u64]>,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    /// Whether a prefill worker has computed the prompt, so that it only has to be fetched.
    pub is_prefilled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event {
    pub at: Duration,
    pub id: JobId,
    pub stage: Stage,
    pub cached_tokens: u32,
}

/// Each job that is not cancelled passes all three, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Admitted,
    FirstToken,
    Finished,
}

pub struct Engine {
    hardware: Hardware,
    block_size: u32,
    cache: BlockCache,
    /// The jobs on their way to the queue, by when they get there.
    arriving: BTreeMap<(Duration, JobId), Job>,
    waiting: VecDeque<Job>,
    /// The jobs in prefill. All but the last get their first token when this step ends.
    prefilling: Vec<RunningJob>,
    /// The jobs that decode, by the step that yields their last token.
    decoding: BTreeMap<(u64, JobId), RunningJob>,
    /// The tokens that all decoding jobs attend to.
    context: u64,
    steps: u64,
    /// The tokens of all runs of steps that have ended.
    generated: u64,
    step_run: Option<StepRun>,
    events: VecDeque<Event>,
    work: f64,
}

struct RunningJob {
    job: Job,
    hold: CacheHold,
    cached: u32,
    /// The prompt's tokens that are cached, computed or in this step.
    scheduled: u32,
}

/// A run of steps between which nothing is decided: one step with a prefill in it, or many decode steps.
#[derive(Clone, Copy)]
struct StepRun {
    began: Duration,
    ends: Duration,
    steps: u64,
    /// The seconds of the first step, and how much longer each is than the one before.
    first: f64,
    growth: f64,
}

impl Engine {
    pub fn new(hardware: Hardware, block_size: u32) -> Self {
        Self {
            hardware,
            block_size,
            cache: BlockCache::new((hardware.cache_tokens / u64::from(block_size)) as usize),
            arriving: BTreeMap::new(),
            waiting: VecDeque::new(),
            prefilling: Vec::new(),
            decoding: BTreeMap::new(),
            context: 0,
            steps: 0,
            generated: 0,
            step_run: None,
            events: VecDeque::new(),
            work: 0.0,
        }
    }

    /// Sends a job to the engine. It is given at least one token of prompt and of output.
    pub fn submit(&mut self, now: Duration, mut job: Job) {
        job.prompt_tokens = job.prompt_tokens.max(1);
        job.output_tokens = job.output_tokens.max(1);
        let fetched = if job.is_prefilled { job.prompt_tokens } else { 0 };
        let transfer = Duration::from_secs_f64(self.hardware.transfer * f64::from(fetched));
        self.arriving.insert((now + self.hardware.arrival_delay(job.prompt_tokens) + transfer, job.id), job);
    }

    /// Cancels a job, which then has no more events. Its memory is free at once, but a step that has begun runs on.
    pub fn cancel(&mut self, now: Duration, id: JobId) {
        self.advance(now);
        self.events.retain(|event| event.id != id);
        self.arriving.retain(|_, job| job.id != id);
        self.waiting.retain(|job| job.id != id);
        if let Some(at) = self.prefilling.iter().position(|running| running.job.id == id) {
            let RunningJob { job, mut hold, scheduled, .. } = self.prefilling.remove(at);
            if scheduled < job.prompt_tokens {
                let computed = (scheduled / self.block_size) as usize;
                self.cache.shorten(&mut hold, job.blocks.len().saturating_sub(computed));
            }
            self.cache.release(hold);
        }
        if let Some(((last, _), running)) = self.decoding.extract_if(.., |key, _| key.1 == id).next() {
            self.context -= running.job.tokens() - (last - self.steps);
            self.cache.release(running.hold);
        }
        self.interrupt(now);
    }

    /// Returns the next event that has happened by `now`.
    pub fn poll(&mut self, now: Duration) -> Option<Event> {
        self.advance(now);
        self.events.pop_front()
    }

    /// Returns when to poll next. Tokens between a job's first and last need no poll.
    pub fn deadline(&self) -> Option<Duration> {
        let due = [self.events.front().map(|event| event.at), self.next_arrival(), self.step_run_end()];
        due.into_iter().flatten().min()
    }

    /// Returns how many tokens each decoding job has produced. It must follow a poll at `now`.
    pub fn produced(&self, now: Duration) -> impl Iterator<Item = (JobId, u32)> {
        let steps = self.steps + self.step_run.map_or(0, |step_run| step_run.done(now));
        let left = move |last: u64| last.saturating_sub(steps) as u32;
        self.decoding.iter().map(move |(&(last, id), running)| (id, running.job.output_tokens - left(last)))
    }

    /// Returns what `vllm:num_requests_waiting` would show.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Returns what `vllm:num_requests_running` would show.
    pub fn running(&self) -> usize {
        self.prefilling.len() + self.decoding.len()
    }

    /// Returns what `vllm:generation_tokens_total` would show.
    pub fn generated(&self, now: Duration) -> u64 {
        self.generated + self.decoding.len() as u64 * self.step_run.map_or(0, |step_run| step_run.done(now))
    }

    /// Returns what `vllm:kv_cache_usage_perc` would show.
    pub fn memory_usage(&self) -> f64 {
        let blocks = self.hardware.cache_tokens / u64::from(self.block_size);
        (self.cache.held() as f64 / blocks as f64).min(1.0)
    }

    pub fn cache(&self) -> &BlockCache {
        &self.cache
    }

    /// Returns the seconds spent on tokens so far, without what a step costs however empty it is.
    pub fn work(&self) -> f64 {
        self.work
    }

    fn next_arrival(&self) -> Option<Duration> {
        self.arriving.first_key_value().map(|(&(at, _), _)| at)
    }

    fn step_run_end(&self) -> Option<Duration> {
        self.step_run.map(|step_run| step_run.ends)
    }

    fn advance(&mut self, now: Duration) {
        loop {
            let until = self.step_run_end().map_or(now, |ends| ends.min(now));
            if let Some(next) = self.arriving.first_entry().filter(|next| next.key().0 <= until) {
                let ((at, _), job) = next.remove_entry();
                self.waiting.push_back(job);
                match self.step_run {
                    Some(_) => self.interrupt(at),
                    None => self.begin(at),
                }
            } else if let Some(step_run) = self.step_run.take_if(|step_run| step_run.ends <= now) {
                self.end(step_run);
                self.begin(step_run.ends);
            } else {
                return;
            }
        }
    }

    /// Ends the current run of steps after the step that is running.
    fn interrupt(&mut self, now: Duration) {
        if let Some(step_run) = &mut self.step_run {
            step_run.steps = step_run.steps.min(step_run.done(now) + 1);
            step_run.ends = step_run.after(step_run.steps);
        }
    }

    fn begin(&mut self, now: Duration) {
        let decodes = self.decoding.len() as u32;
        let (prefill, pairs) = self.schedule(now, self.hardware.step_tokens.saturating_sub(decodes));
        let steps = match self.decoding.first_key_value() {
            _ if prefill > 0 => 1,
            Some((&(last, _), _)) => last - self.steps,
            None => return,
        };
        self.work += self.hardware.token * f64::from(prefill) + self.hardware.pair * pairs;
        let first = self.hardware.step(decodes + prefill, pairs, self.context as f64);
        let growth = self.hardware.context * f64::from(decodes);
        let step_run = StepRun { began: now, ends: now, steps, first, growth };
        self.step_run = Some(StepRun { ends: step_run.after(steps), ..step_run });
    }

    /// Fills a step with up to `room` tokens of prompt. Returns them, and the pairs that they attend to.
    fn schedule(&mut self, now: Duration, room: u32) -> (u32, f64) {
        let mut tokens = 0;
        let mut pairs = 0.0;
        while tokens < room {
            let Some(running) = self.prefilling.last_mut().filter(|running| running.unscheduled() > 0) else {
                if self.admit(now) { continue } else { break }
            };
            let chunk = running.unscheduled().min(room - tokens);
            pairs += f64::from(chunk) * (f64::from(running.scheduled) + f64::from(chunk) / 2.0);
            running.scheduled += chunk;
            tokens += chunk;
        }
        (tokens, pairs)
    }

    fn admit(&mut self, now: Duration) -> bool {
        let size = self.block_size;
        let full = self.running() >= self.hardware.batch;
        let fits = |job: &mut Job| !full && self.cache.fits(&job.blocks, job.private_blocks(size));
        let Some(job) = self.waiting.pop_front_if(fits) else { return false };
        let cached = job.cached_tokens(self.cache.depth(&job.blocks), size);
        let hold = self.cache.hold(&job.blocks, job.private_blocks(size));
        let scheduled = if job.is_prefilled { job.prompt_tokens - 1 } else { cached };
        let running = RunningJob { job, hold, cached, scheduled };
        self.events.push_back(running.event(now, Stage::Admitted));
        self.prefilling.push(running);
        true
    }

    fn end(&mut self, StepRun { ends, steps, .. }: StepRun) {
        let decodes = self.decoding.len() as u64;
        let each = self.hardware.context * self.context as f64 + self.hardware.token * decodes as f64;
        self.work += each * steps as f64;
        self.steps += steps;
        self.generated += decodes * steps;
        self.context += decodes * steps;
        for running in self.prefilling.extract_if(.., |running| running.unscheduled() == 0) {
            self.events.push_back(running.event(ends, Stage::FirstToken));
            self.context += u64::from(running.job.prompt_tokens) + 1;
            self.generated += 1;
            let last = self.steps + u64::from(running.job.output_tokens) - 1;
            self.decoding.insert((last, running.job.id), running);
        }
        while let Some(done) = self.decoding.first_entry().filter(|next| next.key().0 <= self.steps) {
            let running = done.remove();
            self.events.push_back(running.event(ends, Stage::Finished));
            self.context -= running.job.tokens();
            self.cache.release(running.hold);
        }
    }
}

impl Job {
    /// Returns the tokens that `depth` cached blocks save. The last token is always computed, for its logits.
    pub fn cached_tokens(&self, depth: usize, block_size: u32) -> u32 {
        (depth as u32).saturating_mul(block_size).min(self.prompt_tokens.saturating_sub(1))
    }

    /// Returns the blocks that the job needs beyond those of its prompt.
    pub fn private_blocks(&self, block_size: u32) -> usize {
        (self.tokens().div_ceil(block_size.into()) as usize).saturating_sub(self.blocks.len())
    }

    fn tokens(&self) -> u64 {
        u64::from(self.prompt_tokens) + u64::from(self.output_tokens)
    }
}

impl RunningJob {
    fn unscheduled(&self) -> u32 {
        self.job.prompt_tokens - self.scheduled
    }

    fn event(&self, at: Duration, stage: Stage) -> Event {
        Event { at, id: self.job.id, stage, cached_tokens: self.cached }
    }
}

impl StepRun {
    /// Returns when the first `steps` have ended.
    fn after(&self, steps: u64) -> Duration {
        let steps = steps as f64;
        self.began + Duration::from_secs_f64(steps * (self.first + self.growth * (steps - 1.0) / 2.0))
    }

    /// Returns how many of the steps have ended by `now`.
    fn done(&self, now: Duration) -> u64 {
        let mut low = 0;
        let mut high = self.steps;
        while low < high {
            let middle = (low + high).div_ceil(2);
            if self.after(middle) <= now { low = middle } else { high = middle - 1 }
        }
        low
    }
}
