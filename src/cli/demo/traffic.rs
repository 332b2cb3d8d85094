//! The demo's clients. All that they print is read from the gateway's replies and metrics.

use std::error::Error;
use std::time::Duration;

use serde_json::{Value, json};

use crate::cli::print;
use crate::net::{Client, Fetched};
use crate::wire::exposition::samples;

const ANSWER: Duration = Duration::from_secs(30);
const TURNS: u32 = 4;

type Shown<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

struct Chat<'a> {
    client: Client,
    gateway: &'a str,
}

pub async fn show(gateway: &str, admin: &str, requests: u32) -> Shown {
    let chat = Chat { client: Client::new(), gateway };
    let examples = [
        (
            "A client turns thinking off, and would have run on the engine's thinking defaults",
            json!({"chat_template_kwargs": {"enable_thinking": false}}),
        ),
        (
            "A client library leaves the temperature where no engine reads it",
            json!({"extra_body": {"temperature": 0.1}}),
        ),
        ("A client asks for more than the rules let it", json!({"top_k": 500, "max_tokens": 30000})),
        ("A client breaks a rule", json!({"temperature": 1.9})),
    ];
    let shown = requests.min(examples.len() as u32);
    for (story, fields) in examples.into_iter().take(shown as usize) {
        chat.example(story, fields).await?;
    }
    chat.converse(requests - shown).await?;
    let scrape = chat.client.fetch(&format!("{admin}/metrics"), None, None, ANSWER).await?.body;
    let scrape = String::from_utf8_lossy(&scrape);
    print(format_args!(
        "{} requests in conversations of {TURNS} turns behind one system prompt:",
        requests - shown
    ))?;
    let hits = samples(&scrape, "tokenweir_prefix_cache_hits_total");
    for (hits, queries) in hits
        .zip(samples(&scrape, "tokenweir_prefix_cache_queries_total"))
        .filter(|(_, queries)| queries.value > 0.0)
    {
        let (backend, share) =
            (hits.label("backend").unwrap_or_default(), 100.0 * hits.value / queries.value);
        print(format_args!(
            "  {backend} had {} of {} prompt tokens cached ({share:.0}%)",
            hits.value, queries.value
        ))?;
    }
    Ok(())
}

impl Chat<'_> {
    async fn ask(&self, messages: &[Value], mut fields: Value) -> Shown<Fetched> {
        (fields["model"], fields["messages"]) = (json!("qwen3"), json!(messages));
        let url = format!("{}/v1/chat/completions", self.gateway);
        Ok(self.client.fetch(&url, Some(fields.to_string().into()), None, ANSWER).await?)
    }

    async fn example(&self, story: &str, fields: Value) -> Shown {
        print(format_args!("{story}:\n  sends  {fields}"))?;
        let reply = self.ask(&[json!({"role": "user", "content": "Hello"})], fields).await?;
        let header = |name| reply.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if !reply.status.is_success() {
            let error: Value = serde_json::from_slice(&reply.body)?;
            return Ok(print(format_args!(
                "  gets   {}: {}\n",
                reply.status.as_u16(),
                error["error"]["message"].as_str().unwrap_or_default()
            ))?);
        }
        let ruled = header("x-tokenweir-params")
            .split(", ")
            .filter(|param| !param.ends_with("engine") && !param.starts_with("min_p"));
        print(format_args!(
            "  runs   {}",
            ruled.map(|param| format!("{})", param.replace(";source=", " ("))).collect::<Vec<_>>().join(", ")
        ))?;
        if let Some((_, message)) = header("x-tokenweir-warnings").split_once(";message=") {
            print(format_args!("  is told {message}"))?;
        }
        Ok(print("")?)
    }

    async fn converse(&self, requests: u32) -> Shown {
        let mut messages = Vec::new();
        for request in 0..requests {
            if request % TURNS == 0 {
                messages = vec![
                    json!({"role": "system", "content": "You answer questions about rivers and weirs. ".repeat(40)}),
                ];
            }
            let question = format!("Question {request}: how much water passes here? ").repeat(8);
            messages.push(json!({"role": "user", "content": question}));
            let reply = self.ask(&messages, json!({})).await?;
            let answer: Value = serde_json::from_slice(&reply.body)?;
            let answer = answer["choices"][0]["message"]["content"]
                .as_str()
                .ok_or(format!("a request got {}", reply.status))?;
            messages.push(json!({"role": "assistant", "content": answer}));
        }
        Ok(())
    }
}
