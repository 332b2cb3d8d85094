//! The same requests through the gateway and in turns, by the engines' own counters.

use serde_json::json;

use super::{ensure, exhibit, tell};
use crate::cli::demo::Shown;
use crate::cli::demo::chat::Conversation;
use crate::cli::demo::engine::{Tokens, counted};
use crate::cli::demo::stage::Stage;
use crate::tools::report::words::{count, percent};

const CONVERSATIONS: u32 = 12;
const TURNS: u32 = 5;
pub const REQUESTS: u32 = CONVERSATIONS * TURNS;
/// A smaller gain in the hit ratio would be no reason for anything.
const LEAST_GAIN: f64 = 0.1;
const BAR: usize = 20;

pub async fn play(stage: &mut Stage) -> Shown {
    let engines = stage.engines.len();
    tell(format_args!(
        "{CONVERSATIONS} conversations of {TURNS} turns, each about a long document of its own, arrive in a \
         shuffled order: once at {engines} engines in turn, and once through tokenweir."
    ))?;
    let mut twins = Vec::new();
    for engine in &stage.engines {
        twins.push(engine.twin().await?);
    }
    // In lock-step, round robin would always hit or always miss.
    let mut order: Vec<_> = (0..REQUESTS).map(|request| (request % CONVERSATIONS) as usize).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut order);
    // Each side goes on from its own engines' answers, which only they have cached.
    let [mut in_turn, mut routed] =
        [(); 2].map(|()| Vec::from_iter((0..CONVERSATIONS).map(Conversation::about)));
    let before = counted(&stage.client, &stage.engines).await?;
    // No answer ends by itself so soon, so both sides have prompts of one length.
    let fields = || json!({"max_tokens": 16, "chat_template_kwargs": {"enable_thinking": false}});
    for (&number, twin) in order.iter().zip(twins.iter().cycle()) {
        let (in_turn, routed) = (&mut in_turn[number], &mut routed[number]);
        let reply = twin.ask(&stage.client, in_turn.ask(fields())).await?;
        in_turn.hear(&reply);
        let reply = stage.ask(routed.ask(fields())).await?.answered()?;
        routed.hear(&reply);
    }
    let (in_turn, after) =
        (counted(&stage.client, &twins).await?, counted(&stage.client, &stage.engines).await?);
    let routed = Tokens { all: after.all - before.all, cached: after.cached - before.cached };
    ensure(
        ratio(routed) >= ratio(in_turn) + LEAST_GAIN,
        format_args!(
            "the hit ratio was {}, and round robin's {}",
            percent(ratio(routed)),
            percent(ratio(in_turn))
        ),
    )?;
    exhibit(&[("round robin", bar(in_turn)), ("with tokenweir", bar(routed))])?;
    let computed = |tokens: Tokens| count((tokens.all - tokens.cached) as u64);
    tell(format_args!(
        "The engines computed {} prompt tokens instead of {}. Your own gain depends on your traffic.",
        computed(routed),
        computed(in_turn)
    ))
}

fn ratio(tokens: Tokens) -> f64 {
    tokens.cached / tokens.all
}

fn bar(tokens: Tokens) -> String {
    let filled = "#".repeat((ratio(tokens) * BAR as f64).round() as usize);
    format!("{filled:.<BAR$} {} of {} prompt tokens cached", percent(ratio(tokens)), count(tokens.all as u64))
}
