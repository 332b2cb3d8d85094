//! What the demo's clients send, and what they get.

use std::time::Duration;

use serde_json::{Value, json};

use super::DemoResult;
use crate::proxy::net::{FetchedReply, HttpClient};

pub const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct ChatReply(FetchedReply);

/// A series of questions about one long document. Each request repeats the history.
pub struct Conversation {
    messages: Vec<Value>,
}

/// Returns a request body that has `fields` and one user message.
pub fn question(text: &str, mut fields: Value) -> Value {
    fields["messages"] = json!([{"role": "user", "content": text}]);
    fields
}

pub async fn post(client: &HttpClient, url: &str, model: &str, mut body: Value) -> DemoResult<ChatReply> {
    body["model"] = model.into();
    let url = format!("{url}/v1/chat/completions");
    Ok(ChatReply(client.fetch(&url, Some(body.to_string().into()), None, REPLY_TIMEOUT).await?))
}

impl ChatReply {
    /// Returns the reply if its status is a success, and an error otherwise.
    pub fn error_for_status(self) -> DemoResult<Self> {
        if !self.0.status.is_success() {
            let body = String::from_utf8_lossy(&self.0.body);
            return Err(format!("a request got {}: {body}", self.0.status).into());
        }
        Ok(self)
    }

    pub fn status(&self) -> http::StatusCode {
        self.0.status
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.0.headers.get(name)?.to_str().ok()
    }

    /// Returns the id of the request's record. A reply straight from an engine has none.
    pub fn id(&self) -> Option<&str> {
        self.header("x-tokenweir-id")
    }

    /// Returns the engine's own count of the tokens, from a reply that was not streamed.
    pub fn usage(&self) -> DemoResult<Value> {
        Ok(serde_json::from_slice::<Value>(&self.0.body)?["usage"].take())
    }

    /// Returns the generated text, whether or not the reply was streamed.
    fn text(&self) -> String {
        let body = String::from_utf8_lossy(&self.0.body);
        let content_of = |line: &str| {
            let event: Value = serde_json::from_str(line.trim_start_matches("data: ")).ok()?;
            let choice = &event["choices"][0];
            Some(choice["message"]["content"].as_str().or(choice["delta"]["content"].as_str())?.to_owned())
        };
        body.lines().filter_map(content_of).collect()
    }
}

impl Conversation {
    /// Starts a conversation about the document with this number. Each number gives a different one.
    pub fn about(number: u32) -> Self {
        let document = format!("Survey {number} found the weir sound and the river high. ").repeat(60);
        let system = "You answer questions about rivers and weirs.";
        Self {
            messages: vec![
                json!({"role": "system", "content": system}),
                json!({"role": "user", "content": document}),
            ],
        }
    }

    /// Adds a question, and returns a request body that has `fields` and the whole history.
    pub fn next_request(&mut self, mut fields: Value) -> Value {
        let question = format!("Question {}: how much water passes here?", self.messages.len() / 2);
        self.messages.push(json!({"role": "user", "content": question}));
        fields["messages"] = json!(self.messages);
        fields
    }

    pub fn add_reply(&mut self, reply: &ChatReply) {
        self.messages.push(json!({"role": "assistant", "content": reply.text()}));
    }
}
