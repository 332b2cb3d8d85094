//! Sends the same requests through the gateway and by round robin, and compares the engines' cache hits.

use serde_json::json;

use super::{ensure, narrate, print_table};
use crate::cli::demo::DemoResult;
use crate::cli::demo::chat::{ChatReply, Conversation};
use crate::cli::demo::stack::DemoStack;
use crate::tools::report::format::{count, percent};

const CONVERSATIONS: u32 = 12;
const TURNS: u32 = 5;
pub const REQUESTS: u32 = CONVERSATIONS * TURNS;
/// The scene fails if the gateway raises the hit ratio by less than this.
const MIN_GAIN: f64 = 0.1;
const BAR_WIDTH: usize = 20;

/// How many prompt tokens the engines received, and how many of them were cached. They are summed from the replies,
/// since the engines' counters also have the prompts with which the gateway measures.
#[derive(Clone, Copy, Default)]
struct PromptTokens {
    all: f64,
    cached: f64,
}

pub async fn play(stack: &mut DemoStack) -> DemoResult {
    let engines = stack.engines.len();
    narrate(format_args!(
        "{CONVERSATIONS} conversations of {TURNS} turns, each about a long document of its own, arrive in a \
         shuffled order: once at {engines} engines in turn, and once through tokenweir."
    ))?;
    let mut standalone_engines = Vec::new();
    for engine in &stack.engines {
        standalone_engines.push(engine.start_standalone().await?);
    }
    // In lock-step, round robin would always hit or always miss.
    let mut order: Vec<_> = (0..REQUESTS).map(|request| (request % CONVERSATIONS) as usize).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut order);
    // Each side goes on from its own engines' answers, which only they have cached.
    let mut round_robin: Vec<_> = (0..CONVERSATIONS).map(Conversation::about).collect();
    let mut routed: Vec<_> = (0..CONVERSATIONS).map(Conversation::about).collect();
    let [mut round_robin_tokens, mut routed_tokens] = [PromptTokens::default(); 2];
    // No answer ends by itself so soon, so both sides have prompts of one length.
    let fields = || json!({"max_tokens": 16, "chat_template_kwargs": {"enable_thinking": false}});
    for (&number, engine) in order.iter().zip(standalone_engines.iter().cycle()) {
        let reply = engine.send(&stack.client, round_robin[number].next_request(fields())).await?;
        round_robin[number].add_reply(&reply);
        round_robin_tokens.add(&reply)?;
        let reply = stack.send(routed[number].next_request(fields())).await?.error_for_status()?;
        routed[number].add_reply(&reply);
        routed_tokens.add(&reply)?;
    }
    let (round_robin, routed) = (round_robin_tokens, routed_tokens);
    ensure(
        hit_ratio(routed) >= hit_ratio(round_robin) + MIN_GAIN,
        format_args!(
            "the hit ratio was {}, and round robin's {}",
            percent(hit_ratio(routed)),
            percent(hit_ratio(round_robin))
        ),
    )?;
    print_table(&[("round robin", bar(round_robin)), ("with tokenweir", bar(routed))])?;
    let computed = |tokens: PromptTokens| count((tokens.all - tokens.cached) as u64);
    narrate(format_args!(
        "The engines computed {} prompt tokens instead of {}. Your own gain depends on your traffic.",
        computed(routed),
        computed(round_robin)
    ))
}

impl PromptTokens {
    fn add(&mut self, reply: &ChatReply) -> DemoResult {
        let usage = reply.usage()?;
        self.all += usage["prompt_tokens"].as_f64().ok_or("a reply has no usage")?;
        self.cached += usage["prompt_tokens_details"]["cached_tokens"].as_f64().unwrap_or(0.0);
        Ok(())
    }
}

fn hit_ratio(tokens: PromptTokens) -> f64 {
    tokens.cached / tokens.all
}

fn bar(tokens: PromptTokens) -> String {
    let filled = "#".repeat((hit_ratio(tokens) * BAR_WIDTH as f64).round() as usize);
    format!(
        "{filled:.<BAR_WIDTH$} {} of {} prompt tokens cached",
        percent(hit_ratio(tokens)),
        count(tokens.all as u64)
    )
}
