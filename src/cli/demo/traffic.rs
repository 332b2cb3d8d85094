//! Traffic for the console to show: conversations in both modes, streamed or not, and now and then a slip.

use std::time::Duration;

use serde_json::{Value, json};

use super::Shown;
use super::chat::{Conversation, question};
use super::engine::Engine;
use super::stage::Stage;

const AT_ONCE: usize = 6;
/// One request in so many starts a new conversation, and one in so many is a slip.
const TURNS: u32 = 6;
const SLIPS: u32 = 12;
/// Clear of the scenes' documents.
const FIRST_DOCUMENT: u32 = 1000;

pub async fn send(stage: &mut Stage, requests: u32, pause: Duration) -> Shown {
    let mut rng = fastrand::Rng::with_seed(0);
    let begin = |number: u32| (number, Conversation::about(FIRST_DOCUMENT.saturating_add(number)));
    let mut open: Vec<_> = (0..AT_ONCE as u32).map(begin).collect();
    for request in 0..requests {
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        // Nobody reads the engines' logs any more.
        stage.engines.iter().try_for_each(Engine::forget)?;
        if rng.u32(..SLIPS) == 0 {
            stage.ask(slip(&mut rng)).await?;
            continue;
        }
        let place = &mut open[rng.usize(..AT_ONCE)];
        if rng.u32(..TURNS) == 0 {
            *place = begin(request.saturating_add(AT_ONCE as u32));
        }
        let (number, conversation) = place;
        let mut fields =
            json!({"stream": *number % 3 > 0, "chat_template_kwargs": {"enable_thinking": rng.bool()}});
        // Those who say who they are take part in the experiment.
        if *number % 4 > 0 {
            fields["user"] = format!("visitor-{number}").into();
        }
        let reply = stage.ask(conversation.ask(fields)).await?.answered()?;
        conversation.hear(&reply);
    }
    Ok(())
}

/// One is ignored, one is overruled, one is clamped and one is refused.
fn slip(rng: &mut fastrand::Rng) -> Value {
    let fields = match rng.u8(..4) {
        0 => json!({"extra_body": {"temperature": 0.1}}),
        1 => json!({"top_k": 500}),
        2 => json!({"max_tokens": 30000}),
        _ => json!({"temperature": 1.9}),
    };
    question("Is the river high today?", fields)
}
