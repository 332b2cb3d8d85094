//! Traffic that we make up, for kinds of which no trace is public.

use std::f64::consts::TAU;
use std::time::Duration;

use tokenweir::unstable::simulate::trace::{Request, Trace};

const BLOCK_SIZE: u32 = 256;

pub struct TraceGenerator(fastrand::Rng);

/// What the requests of a steady flow look like.
#[derive(Clone, Copy)]
pub struct Shape {
    /// The median tokens of a prompt and of a reply.
    pub prompt: u32,
    pub output: u32,
    /// The standard deviation of their logarithms.
    pub spread: f64,
    /// Each prompt is about one of so many documents. With none, prompts share nothing.
    pub documents: u64,
}

impl TraceGenerator {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    /// Generates chat behind one system prompt of 8k tokens, with minutes between turns.
    pub fn chat(&mut self, sessions: u64) -> Trace {
        let system = self.extend(&[], 8192 / BLOCK_SIZE);
        let mut requests = Vec::new();
        let mut began = 0.0;
        for session in 0..sessions {
            began += self.exponential(0.7);
            let mut at = began;
            let mut blocks = system.clone();
            let mut tokens = 8192;
            loop {
                tokens += self.tokens(250.0, 1.2, 8000);
                blocks = self.extend(&blocks, tokens / BLOCK_SIZE);
                let output = self.tokens(220.0, 0.8, 2000);
                requests.push(request(at, session, &blocks, tokens, output));
                tokens += output;
                if self.0.f64() < 0.3 || tokens > 30_000 {
                    break;
                }
                at += 60.0 + self.lognormal(120.0, 0.8);
            }
        }
        // Later turns alone would be a quiet tail.
        requests.retain(|request| request.at <= Duration::from_secs_f64(began));
        in_order(requests, BLOCK_SIZE)
    }

    /// Generates short prompts that share nothing, with long replies.
    pub fn unshared(&mut self, requests: u64) -> Trace {
        let mut at = 0.0;
        let requests = (0..requests).map(|session| {
            at += self.exponential(0.2);
            let prompt = self.tokens(600.0, 0.9, 8000);
            let output = self.tokens(500.0, 0.8, 4000);
            request(at, session, &self.extend(&[], prompt.div_ceil(BLOCK_SIZE)), prompt, output)
        });
        in_order(requests.collect(), BLOCK_SIZE)
    }

    /// Generates Poisson arrivals of one shape, at `rate` a second.
    pub fn steady(&mut self, shape: Shape, rate: f64, requests: u64, streams: bool) -> Trace {
        let documents =
            Vec::from_iter((0..shape.documents).map(|_| self.extend(&[], shape.prompt / BLOCK_SIZE)));
        let mut at = 0.0;
        let requests = (0..requests).map(|nth| {
            at += self.exponential(1.0 / rate);
            let prompt = self.tokens(shape.prompt.into(), shape.spread, 40_000);
            let output = self.tokens(shape.output.into(), shape.spread, shape.output.max(8000));
            let session = nth.checked_rem(shape.documents).unwrap_or(nth);
            let document = documents.get(session as usize).map_or(&[][..], Vec::as_slice);
            let blocks = self.extend(document, prompt / BLOCK_SIZE);
            Request { streams, ..request(at, session, &blocks, prompt, output) }
        });
        in_order(requests.collect(), BLOCK_SIZE)
    }

    /// Generates the turns of one conversation. Each adds the last reply and 500 tokens to the prompt.
    pub fn conversation(&mut self, shape: Shape, turns: u32, session: u64) -> Vec<Request> {
        let mut prompt = self.tokens(shape.prompt.into(), shape.spread, 40_000);
        let mut blocks = Vec::new();
        let turn = |_| {
            let output = self.tokens(shape.output.into(), shape.spread, 8000);
            blocks = self.extend(&blocks, prompt / BLOCK_SIZE);
            let request = request(0.0, session, &blocks, prompt, output);
            prompt += output + 500;
            request
        };
        (0..turns).map(turn).collect()
    }

    /// Adds about as many tool calls as `trace` has requests, behind two hot prefixes. It imitates
    /// Mooncake's tool and agent trace.
    pub fn with_tools(&mut self, trace: Trace) -> Trace {
        let size = trace.block_size;
        let span = trace.span().as_secs_f64();
        let long = self.extend(&[], 6144 / size);
        let short = self.extend(&[], 2560 / size);
        let calls = (0..trace.requests.len() * 11_577 / 12_031).map(|_| {
            let (prefix, own, output) = if self.0.f64() < 0.8 {
                (&long, 20 + self.exponential(650.0) as u32, [3, 3, 27][self.0.usize(..3)])
            } else {
                (&short, self.0.u32(400..=620), self.0.u32(16..=24))
            };
            let prompt = prefix.len() as u32 * size + own;
            let blocks = self.extend(prefix, prompt.div_ceil(size));
            request(self.0.f64() * span, self.0.u64(..), &blocks, prompt, output)
        });
        in_order(calls.chain(trace.requests).collect(), size)
    }

    /// Returns `prefix`, extended to `length` with blocks that nobody has seen.
    fn extend(&mut self, prefix: &[u64], length: u32) -> Vec<u64> {
        let new = std::iter::repeat_with(|| self.0.u64(..));
        prefix.iter().copied().chain(new).take(length as usize).collect()
    }

    fn tokens(&mut self, median: f64, sigma: f64, most: u32) -> u32 {
        (self.lognormal(median, sigma).ceil() as u32).clamp(1, most)
    }

    fn lognormal(&mut self, median: f64, sigma: f64) -> f64 {
        let normal = self.exponential(2.0).sqrt() * (TAU * self.0.f64()).cos();
        median * (sigma * normal).exp()
    }

    fn exponential(&mut self, mean: f64) -> f64 {
        -mean * (1.0 - self.0.f64()).ln()
    }
}

fn request(at: f64, session: u64, blocks: &[u64], prompt_tokens: u32, output_tokens: u32) -> Request {
    let at = Duration::from_secs_f64(at);
    Request { at, session, blocks: blocks.into(), prompt_tokens, output_tokens, streams: true }
}

fn in_order(mut requests: Vec<Request>, block_size: u32) -> Trace {
    requests.sort_by_key(|request| request.at);
    Trace { block_size, requests }
}
