//! The logprobs of a prompt. In SGLang's pair only the prefill worker has them, and the decode worker answers without.

use bytes::Bytes;
use serde_json::Value;

use crate::core::engine::Surface;
use crate::core::sampling::RequestBody;
use crate::core::wire::sse;

const GENERATE_LISTS: [&str; 3] = ["input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs"];
const COMPLETION_LISTS: [&str; 4] = ["text_offset", "token_logprobs", "tokens", "top_logprobs"];

/// The lists of each prompt, which go in front of the decode worker's.
pub struct PromptLogprobs {
    surface: Surface,
    prompts: Vec<Value>,
    /// The bytes of the reply that they came from.
    pub size: usize,
}

impl PromptLogprobs {
    pub fn are_asked_by(request: &RequestBody) -> bool {
        match request.endpoint.surface {
            Surface::Generate => request.is_set("return_logprob"),
            Surface::Completions => request.is_set("echo") && request.is_set("logprobs"),
            _ => false,
        }
    }

    /// Returns `None` if the prefill worker's reply is not JSON.
    pub fn in_reply(surface: Surface, reply: &[u8]) -> Option<Self> {
        let mut json = serde_json::from_slice(reply).ok()?;
        let prompts = Vec::from_iter(parts(surface, &mut json).map(|(_, lists)| lists.take()));
        Some(Self { surface, prompts, size: reply.len() })
    }

    /// Returns a whole reply, or whole events of a stream, with the lists added.
    pub fn added_to(&mut self, bytes: &Bytes, is_stream: bool) -> Bytes {
        if !is_stream {
            return self.merged(bytes).map_or_else(|| bytes.clone(), Bytes::from);
        }
        let event = |event: &[u8]| match sse::data(event).and_then(|data| self.merged(&data)) {
            Some(data) => format!("data: {data}\n\n").into_bytes(),
            None => event.to_vec(),
        };
        sse::events(bytes).flat_map(event).collect()
    }

    fn merged(&mut self, json: &[u8]) -> Option<String> {
        let mut reply = serde_json::from_slice(json).ok()?;
        for (index, lists) in parts(self.surface, &mut reply) {
            let Some(prompt) = self.prompts.get_mut(index) else { continue };
            if self.surface == Surface::Generate {
                // Each event of this route has all that came before it.
                prepend(lists, prompt, &GENERATE_LISTS, 0);
                // A request may ask for them in other forms too, which the decode worker has nothing of.
                let is_other = |name: &str| name.starts_with("input_") && !GENERATE_LISTS.contains(&name);
                for (name, value) in
                    prompt.as_object().into_iter().flatten().filter(|(name, _)| is_other(name))
                {
                    lists[name] = value.clone();
                }
            } else {
                // The last position is the first output token, which the decode worker lists too.
                prepend(lists, &prompt.take(), &COMPLETION_LISTS, 1);
            }
        }
        Some(reply.to_string())
    }
}

/// Returns the object that holds the lists for each prompt in a reply or an event, with the prompt's index.
fn parts(surface: Surface, reply: &mut Value) -> impl Iterator<Item = (usize, &mut Value)> {
    let (items, name) = match surface {
        Surface::Generate => (Some(reply), "meta_info"),
        _ => (reply.get_mut("choices"), "logprobs"),
    };
    let items = items.into_iter().flat_map(|items| match items {
        Value::Array(items) => items.as_mut_slice(),
        one => std::slice::from_mut(one),
    });
    items.enumerate().filter_map(move |(position, item)| {
        let index = item["index"].as_u64().map_or(position, |index| index as usize);
        Some((index, item.get_mut(name).filter(|lists| lists.is_object())?))
    })
}

fn prepend(lists: &mut Value, prompt: &Value, names: &[&str], left_out: usize) {
    for name in names {
        let Some(first) = prompt[name].as_array() else { continue };
        let rest = lists[name].as_array().into_iter().flatten();
        lists[name] = first[..first.len().saturating_sub(left_out)].iter().chain(rest).cloned().collect();
    }
}
