//! Sample traffic for the console: conversations in both modes, streamed or not, and a few faulty requests.

use std::time::Duration;

use serde_json::{Value, json};

use super::DemoResult;
use super::chat::{Conversation, question};
use super::stack::DemoStack;

const OPEN_CONVERSATIONS: usize = 6;
/// On average, one request in this many starts a new conversation.
const NEW_CONVERSATION_EVERY: u32 = 6;
/// On average, one request in this many has a mistake in its parameters.
const MISTAKE_EVERY: u32 = 12;
/// The scenes use the documents with lower numbers.
const FIRST_DOCUMENT: u32 = 1000;

pub async fn send(stack: &mut DemoStack, requests: u32, pause: Duration) -> DemoResult {
    let mut rng = fastrand::Rng::with_seed(0);
    let new_conversation = |number: u32| (number, Conversation::about(FIRST_DOCUMENT.saturating_add(number)));
    let mut open: Vec<_> = (0..OPEN_CONVERSATIONS as u32).map(new_conversation).collect();
    for request in 0..requests {
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        // Nobody reads the engines' logs any more.
        for engine in stack.all_engines() {
            engine.clear_log()?;
        }
        if rng.u32(..MISTAKE_EVERY) == 0 {
            stack.send(faulty_request(&mut rng)).await?;
            continue;
        }
        let slot = &mut open[rng.usize(..OPEN_CONVERSATIONS)];
        if rng.u32(..NEW_CONVERSATION_EVERY) == 0 {
            *slot = new_conversation(request.saturating_add(OPEN_CONVERSATIONS as u32));
        }
        let (number, conversation) = slot;
        let mut fields =
            json!({"stream": *number % 3 > 0, "chat_template_kwargs": {"enable_thinking": rng.bool()}});
        // Only requests with a `user` take part in the experiment.
        if *number % 4 > 0 {
            fields["user"] = format!("visitor-{number}").into();
        }
        let reply = stack.send(conversation.next_request(fields)).await?.error_for_status()?;
        conversation.add_reply(&reply);
    }
    Ok(())
}

/// Returns one of four requests, whose parameter is ignored, overruled, clamped or refused.
fn faulty_request(rng: &mut fastrand::Rng) -> Value {
    let fields = match rng.u8(..4) {
        0 => json!({"extra_body": {"temperature": 0.1}}),
        1 => json!({"top_k": 500}),
        2 => json!({"max_tokens": 30000}),
        _ => json!({"temperature": 1.9}),
    };
    question("Is the river high today?", fields)
}
