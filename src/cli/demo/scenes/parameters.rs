//! Two requests that an engine gets wrong without a word, each sent to it alone and through the gateway.

use serde_json::{Value, json};

use super::{ensure, exhibit, tell};
use crate::cli::demo::Shown;
use crate::cli::demo::chat::{Reply, question};
use crate::cli::demo::stage::Stage;

const QUESTION: &str = "How high is the weir?";

/// One request through the gateway.
struct Passed {
    reply: Reply,
    /// By the engine's log.
    ran: Value,
    record: Value,
}

pub async fn misplaced(stage: &mut Stage) -> Shown {
    let wanted = 0.1;
    let slip = json!({"extra_body": {"temperature": wanted}});
    tell(format_args!("A client wants temperature {wanted}. Its library sends {slip}."))?;
    let (answer, alone) = alone(stage, slip.clone()).await?;
    ensure(alone["temperature"] != wanted, "the engine read the temperature by itself")?;
    let told = through(stage, slip).await?;
    let warning = told.record["warnings"][0]["message"].as_str().unwrap_or_default();
    let header = told.reply.header("x-tokenweir-warnings").unwrap_or_default();
    ensure(warning.contains("temperature") && header.contains(warning), "the client was not warned")?;
    let mended = through(stage, json!({"temperature": wanted})).await?;
    let runs = &mended.ran["temperature"];
    ensure(*runs == wanted, format_args!("in its proper place, temperature {wanted} ran as {runs}"))?;
    exhibit(&[
        ("the engine alone", format!("answers {}, and samples at {}", answer.status(), alone["temperature"])),
        (
            "with tokenweir",
            format!("the reply says that {} ran, and why: \"{warning}\"", told.ran["temperature"]),
        ),
        ("the client, mended", format!("the engine samples at {runs}")),
    ])?;
    tell("What you asked for is what ran, or you are told.")
}

pub async fn modes(stage: &mut Stage) -> Shown {
    tell(
        "Qwen3's makers give one set of values for thinking and another for answering at once, but an engine has \
         only one set of defaults. A client turns thinking off, and says no more.",
    )?;
    let thinks = |on: bool| json!({"chat_template_kwargs": {"enable_thinking": on}});
    let (_, alone) = alone(stage, thinks(false)).await?;
    let (off, on) = (through(stage, thinks(false)).await?, through(stage, thinks(true)).await?);
    let values = |ran: &Value| format!("temperature {}, top_p {}", ran["temperature"], ran["top_p"]);
    let (alone, without, with) = (values(&alone), values(&off.ran), values(&on.ran));
    ensure(alone == with, format_args!("the engine's defaults are {alone}, and thinking ran with {with}"))?;
    ensure(without != with, format_args!("both modes ran with {with}"))?;
    let source = off.record["params"]["temperature"]["source"].as_str().unwrap_or_default();
    ensure(source == "preset", format_args!("the temperature's source was `{source}`"))?;
    exhibit(&[
        ("the engine alone", format!("{alone}: the values for thinking")),
        ("with tokenweir", format!("{without}: the {source}'s values for this mode")),
        ("thinking on again", with),
    ])?;
    tell("One line of configuration does it, preset = \"qwen3\", and no client has to change.")
}

/// The reply of an engine with no gateway before it, and what it ran.
async fn alone(stage: &Stage, fields: Value) -> Shown<(Reply, Value)> {
    let engine = stage.engines[0].twin().await?;
    let reply = engine.ask(&stage.client, question(QUESTION, fields)).await?;
    Ok((reply, engine.log()?.pop().ok_or("the engine logged nothing")?["params"].take()))
}

/// Fails unless the reply and the record say what the engine ran.
async fn through(stage: &mut Stage, fields: Value) -> Shown<Passed> {
    let reply = stage.ask(question(QUESTION, fields)).await?.answered()?;
    let (_, ran) = stage.ran(std::slice::from_ref(&reply))?.remove(0);
    let record = stage.record(&reply).await?;
    let header = reply.header("x-tokenweir-params").unwrap_or_default();
    for param in ["temperature", "top_p"] {
        let (runs, recorded) = (&ran[param], &record["params"][param]["effective"]);
        let is_said = header.split(", ").any(|said| said.starts_with(&format!("{param}={runs};")));
        ensure(
            is_said && runs == recorded,
            format_args!("{param} ran as {runs}, but the record says {recorded} and the reply {header}"),
        )?;
    }
    Ok(Passed { reply, ran, record })
}
