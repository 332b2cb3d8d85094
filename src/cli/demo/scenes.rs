//! The six scenes. Each sends requests, checks what happened, and prints its claim only if that holds.

mod cache;
mod drift;
mod experiment;
mod parameters;
mod sampler;

use std::fmt::Display;
use std::time::Duration;

use strum::VariantArray;

use super::DemoResult;
use super::stack::DemoStack;
use crate::cli::wrap::wrap;
use crate::cli::{print, printable};

#[derive(Clone, Copy, VariantArray)]
pub enum Scene {
    Misplaced,
    Modes,
    Experiment,
    Cache,
    Drift,
    Sampler,
}

/// Plays the scenes in order, and leaves out any that would exceed `requests` to the gateway.
pub async fn play(stack: &mut DemoStack, requests: u32, pause: Duration) -> DemoResult {
    for (number, scene) in (1..).zip(Scene::VARIANTS) {
        print(format_args!("\n{number}. {}\n", scene.title()))?;
        let needs = scene.requests();
        if needs > requests.saturating_sub(stack.sent) {
            narrate(format_args!("Left out: it takes {needs} requests, and --requests leaves fewer."))?;
            continue;
        }
        scene
            .play(stack)
            .await
            .map_err(|why| printable(&format!("scene {number} did not come out as told: {why}")))?;
        tokio::time::sleep(pause).await;
    }
    Ok(())
}

impl Scene {
    fn title(self) -> &'static str {
        match self {
            Self::Misplaced => "The temperature that never arrived",
            Self::Modes => "Thinking is off, and its defaults are still on",
            Self::Experiment => "An experiment that can prove what it ran",
            Self::Cache => "Conversations that find their cache",
            Self::Drift => "A backend comes back changed",
            Self::Sampler => "A sampler that does not do as it says",
        }
    }

    /// Returns how many requests the scene sends to the gateway.
    fn requests(self) -> u32 {
        match self {
            Self::Misplaced | Self::Modes | Self::Sampler => 2,
            Self::Experiment => experiment::USERS,
            Self::Cache => cache::REQUESTS,
            Self::Drift => 2 * drift::QUESTIONS,
        }
    }

    pub async fn play(self, stack: &mut DemoStack) -> DemoResult {
        match self {
            Self::Misplaced => parameters::misplaced(stack).await,
            Self::Modes => parameters::modes(stack).await,
            Self::Experiment => experiment::play(stack).await,
            Self::Cache => cache::play(stack).await,
            Self::Drift => drift::play(stack).await,
            Self::Sampler => sampler::play(stack).await,
        }
    }
}

fn narrate(sentences: impl Display) -> DemoResult {
    Ok(print(wrap("   ", "   ", &sentences.to_string()))?)
}

/// Prints what a scene observed, as a column of labels and a column of text.
fn print_table(rows: &[(&str, String)]) -> DemoResult {
    let width = rows.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    let line = |(label, text): &(&str, String)| {
        wrap(&format!("     {label:width$}   "), &" ".repeat(width + 8), &printable(text)) + "\n"
    };
    Ok(print(format_args!("\n{}", rows.iter().map(line).collect::<String>()))?)
}

/// Fails the scene unless its claim `holds`. The error says what happened `instead`.
fn ensure(holds: bool, instead: impl Display) -> DemoResult {
    if holds { Ok(()) } else { Err(instead.to_string().into()) }
}
