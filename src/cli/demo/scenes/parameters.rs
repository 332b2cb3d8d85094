//! Two requests that an engine silently gets wrong, each sent to it directly and through the gateway.

use serde_json::{Value, json};

use super::{ensure, narrate, print_table};
use crate::cli::demo::DemoResult;
use crate::cli::demo::chat::{ChatReply, question};
use crate::cli::demo::stack::DemoStack;

const QUESTION: &str = "How high is the weir?";

/// What the client, the engine and the audit log saw of one request through the gateway.
struct ProxiedRequest {
    reply: ChatReply,
    /// The parameters in the engine's log.
    engine_params: Value,
    record: Value,
}

pub async fn misplaced(stack: &mut DemoStack) -> DemoResult {
    let wanted = 0.1;
    let misplaced_fields = json!({"extra_body": {"temperature": wanted}});
    narrate(format_args!("A client wants temperature {wanted}. Its library sends {misplaced_fields}."))?;
    let (answer, direct) = send_directly(stack, misplaced_fields.clone()).await?;
    ensure(direct["temperature"] != wanted, "the engine read the temperature by itself")?;
    let warned = send_through_gateway(stack, misplaced_fields).await?;
    let warning = warned.record["warnings"][0]["message"].as_str().unwrap_or_default();
    let header = warned.reply.header("x-tokenweir-warnings").unwrap_or_default();
    ensure(warning.contains("temperature") && header.contains(warning), "the client was not warned")?;
    let corrected = send_through_gateway(stack, json!({"temperature": wanted})).await?;
    let effective = &corrected.engine_params["temperature"];
    ensure(
        *effective == wanted,
        format_args!("in its proper place, temperature {wanted} ran as {effective}"),
    )?;
    print_table(&[
        (
            "the engine alone",
            format!("answers {}, and samples at {}", answer.status(), direct["temperature"]),
        ),
        (
            "with tokenweir",
            format!(
                "the reply says that {} ran, and why: \"{warning}\"",
                warned.engine_params["temperature"]
            ),
        ),
        ("the client, mended", format!("the engine samples at {effective}")),
    ])?;
    narrate("What you asked for is what ran, or you are told.")
}

pub async fn modes(stack: &mut DemoStack) -> DemoResult {
    narrate(
        "Qwen3's makers give one set of values for thinking and another for answering at once, but an engine has \
         only one set of defaults. A client turns thinking off, and says no more.",
    )?;
    let thinking_fields = |on: bool| json!({"chat_template_kwargs": {"enable_thinking": on}});
    let (_, direct) = send_directly(stack, thinking_fields(false)).await?;
    let off = send_through_gateway(stack, thinking_fields(false)).await?;
    let on = send_through_gateway(stack, thinking_fields(true)).await?;
    let values = |engine_params: &Value| {
        format!("temperature {}, top_p {}", engine_params["temperature"], engine_params["top_p"])
    };
    let direct = values(&direct);
    let not_thinking = values(&off.engine_params);
    let thinking = values(&on.engine_params);
    ensure(
        direct == thinking,
        format_args!("the engine's defaults are {direct}, and thinking ran with {thinking}"),
    )?;
    ensure(not_thinking != thinking, format_args!("both modes ran with {thinking}"))?;
    let source = off.record["params"]["temperature"]["source"].as_str().unwrap_or_default();
    ensure(source == "preset", format_args!("the temperature's source was `{source}`"))?;
    print_table(&[
        ("the engine alone", format!("{direct}: the values for thinking")),
        ("with tokenweir", format!("{not_thinking}: the {source}'s values for this mode")),
        ("thinking on again", thinking),
    ])?;
    narrate("One line of configuration does it, preset = \"qwen3\", and no client has to change.")
}

/// Sends a request straight to an engine, and returns its reply and the parameters that it ran.
async fn send_directly(stack: &DemoStack, fields: Value) -> DemoResult<(ChatReply, Value)> {
    let engine = stack.engines[0].start_standalone().await?;
    let reply = engine.send(&stack.client, question(QUESTION, fields)).await?;
    Ok((reply, engine.log()?.pop().ok_or("the engine logged nothing")?["params"].take()))
}

/// Sends a request through the gateway. Fails unless the reply and the record say what the engine ran.
async fn send_through_gateway(stack: &mut DemoStack, fields: Value) -> DemoResult<ProxiedRequest> {
    let reply = stack.send(question(QUESTION, fields)).await?.error_for_status()?;
    let (_, engine_params) = stack.engine_params(std::slice::from_ref(&reply))?.remove(0);
    let record = stack.record(&reply).await?;
    let header = reply.header("x-tokenweir-params").unwrap_or_default();
    for param in ["temperature", "top_p"] {
        let effective = &engine_params[param];
        let recorded = &record["params"][param]["effective"];
        let is_in_header =
            header.split(", ").any(|entry| entry.starts_with(&format!("{param}={effective};")));
        ensure(
            is_in_header && effective == recorded,
            format_args!("{param} ran as {effective}, but the record says {recorded} and the reply {header}"),
        )?;
    }
    Ok(ProxiedRequest { reply, engine_params, record })
}
