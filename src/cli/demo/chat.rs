//! What the demo's clients send, and what they get.

use std::time::Duration;

use serde_json::{Value, json};

use super::Shown;
use crate::proxy::net::{FetchedReply, HttpClient};

pub const ANSWER: Duration = Duration::from_secs(30);

pub struct Reply(FetchedReply);

/// Questions about one long document, each sent with all that came before.
pub struct Conversation {
    messages: Vec<Value>,
}

/// A request with one message, and `fields` beside it.
pub fn question(text: &str, mut fields: Value) -> Value {
    fields["messages"] = json!([{"role": "user", "content": text}]);
    fields
}

pub async fn post(client: &HttpClient, url: &str, model: &str, mut body: Value) -> Shown<Reply> {
    body["model"] = model.into();
    let url = format!("{url}/v1/chat/completions");
    Ok(Reply(client.fetch(&url, Some(body.to_string().into()), None, ANSWER).await?))
}

impl Reply {
    /// An error unless it is a success.
    pub fn answered(self) -> Shown<Self> {
        match self.0.status.is_success() {
            true => Ok(self),
            false => {
                Err(format!("a request got {}: {}", self.0.status, String::from_utf8_lossy(&self.0.body))
                    .into())
            }
        }
    }

    pub fn status(&self) -> http::StatusCode {
        self.0.status
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.0.headers.get(name)?.to_str().ok()
    }

    /// Of its record. A reply straight from an engine has none.
    pub fn id(&self) -> Option<&str> {
        self.header("x-tokenweir-id")
    }

    /// Of a whole reply, or of a stream.
    fn text(&self) -> String {
        let body = String::from_utf8_lossy(&self.0.body);
        let piece = |line: &str| {
            let event: Value = serde_json::from_str(line.trim_start_matches("data: ")).ok()?;
            let choice = &event["choices"][0];
            Some(choice["message"]["content"].as_str().or(choice["delta"]["content"].as_str())?.to_owned())
        };
        body.lines().filter_map(piece).collect()
    }
}

impl Conversation {
    /// No two numbers give the same document.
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

    /// The next request, with `fields` beside its messages.
    pub fn ask(&mut self, mut fields: Value) -> Value {
        let question = format!("Question {}: how much water passes here?", self.messages.len() / 2);
        self.messages.push(json!({"role": "user", "content": question}));
        fields["messages"] = json!(self.messages);
        fields
    }

    pub fn hear(&mut self, reply: &Reply) {
        self.messages.push(json!({"role": "assistant", "content": reply.text()}));
    }
}
