//! The story. A scene acts, reads what happened, and tells it only if that bears it out.

mod cache;
mod drift;
mod experiment;
mod parameters;

use std::fmt::Display;
use std::time::Duration;

use strum::VariantArray;

use super::Shown;
use super::stage::Stage;
use crate::cli::wrap::wrap;
use crate::cli::{print, printable};

#[derive(Clone, Copy, VariantArray)]
pub enum Scene {
    Misplaced,
    Modes,
    Experiment,
    Cache,
    Drift,
}

/// Plays those that fit into `requests` to the gateway.
pub async fn play(stage: &mut Stage, requests: u32, pause: Duration) -> Shown {
    for (number, scene) in (1..).zip(Scene::VARIANTS) {
        let (title, needs) = scene.billing();
        print(format_args!("\n{number}. {title}\n"))?;
        if needs > requests.saturating_sub(stage.sent) {
            tell(format_args!("Left out: it takes {needs} requests, and --requests leaves fewer."))?;
            continue;
        }
        scene
            .play(stage)
            .await
            .map_err(|why| printable(&format!("scene {number} did not come out as told: {why}")))?;
        tokio::time::sleep(pause).await;
    }
    Ok(())
}

impl Scene {
    /// Its title, and how many requests it sends to the gateway.
    fn billing(self) -> (&'static str, u32) {
        match self {
            Self::Misplaced => ("The temperature that never arrived", 2),
            Self::Modes => ("Thinking is off, and its defaults are still on", 2),
            Self::Experiment => ("An experiment that can prove what it ran", experiment::USERS),
            Self::Cache => ("Conversations that find their cache", cache::REQUESTS),
            Self::Drift => ("A backend comes back changed", 2 * drift::QUESTIONS),
        }
    }

    pub async fn play(self, stage: &mut Stage) -> Shown {
        match self {
            Self::Misplaced => parameters::misplaced(stage).await,
            Self::Modes => parameters::modes(stage).await,
            Self::Experiment => experiment::play(stage).await,
            Self::Cache => cache::play(stage).await,
            Self::Drift => drift::play(stage).await,
        }
    }
}

fn tell(sentences: impl Display) -> Shown {
    Ok(print(wrap("   ", "   ", &sentences.to_string()))?)
}

/// Lines of what was read, each behind its label.
fn exhibit(rows: &[(&str, String)]) -> Shown {
    let width = rows.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    let line = |(label, text): &(&str, String)| {
        wrap(&format!("     {label:width$}   "), &" ".repeat(width + 8), &printable(text)) + "\n"
    };
    Ok(print(format_args!("\n{}", rows.iter().map(line).collect::<String>()))?)
}

/// Fails the scene, with what happened `instead`.
fn ensure(holds: bool, instead: impl Display) -> Shown {
    if holds { Ok(()) } else { Err(instead.to_string().into()) }
}
