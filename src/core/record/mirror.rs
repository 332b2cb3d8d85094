//! What the record of a mirror's copy says of its original, and of the two as a pair.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

/// Readers use this type too, so `dropped` is text: a later release may add reasons.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct MirrorRecord {
    pub name: String,
    pub phase: String,
    /// The id of the request that was copied.
    pub original: String,
    /// Why the copy was not sent, or was given up. It then has no `pair`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<DropReason>"))]
    pub dropped: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pair: Option<Box<Pair>>,
}

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename_all = "snake_case"))]
#[strum(serialize_all = "snake_case")]
pub enum DropReason {
    /// Real requests needed the room, or the mirror had all the copies that it may.
    Load,
    /// The request reads or leaves state at an engine, or has it call a tool.
    Stateful,
    /// An engine broke under the original, and the copy would run where users' requests do.
    Risky,
    /// The gateway stopped, or a reload changed the mirror.
    Ended,
}

#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Pair {
    pub original: PairSide,
    pub copy: PairSide,
    /// The settings in which the two are known to have run differently.
    pub differ_in: Vec<String>,
    /// Whether both were greedy, so that equal models would answer alike.
    pub greedy: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub same_answer: Option<bool>,
}

/// How one of the two requests went. A figure is absent where it does not apply, or is not known.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct PairSide {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub served_model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<String>,
    pub error: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttft_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_tokens: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cut_off: Option<bool>,
    /// It is there if the request asked for JSON, or either answer is a JSON object or list.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub json_parses: Option<bool>,
    /// It is there if the request offered tools.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calls_tool: Option<bool>,
    /// It is there if the answer has tool calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_calls_parse: Option<bool>,
}
