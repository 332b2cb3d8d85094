//! Reads what earlier runs have seen of the guarded experiments from the end of the log, so that a restart neither
//! forgets harm nor gives chance a fresh try.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::thread;

use memchr::memmem::Finder;
use tokio::sync::mpsc::Sender;

use crate::core::config::Config;
use crate::core::guard::Observation;
use crate::core::record::view::LineView;
use crate::proxy::audit::for_each_line_newest_first;

/// Reading stops at whichever of these comes first.
const MAX_LINES: usize = 2_000_000;
const MAX_OBSERVATIONS: usize = 100_000;

pub fn read_in_background(config: &Config, to_judge: Sender<Observation>) {
    let guarded = config.experiments.iter().filter(|experiment| !experiment.guards.is_empty());
    let phases = Vec::from_iter(guarded.map(|experiment| experiment.phase.clone()));
    if phases.is_empty() {
        return;
    }
    let dir = config.audit.dir.clone();
    let send_all = move || {
        read(dir, &phases).into_iter().try_for_each(|observation| to_judge.blocking_send(observation)).ok();
    };
    if let Err(error) = thread::Builder::new().name("guard-history".into()).spawn(send_all) {
        tracing::warn!("the guards start without the evidence in the log: {error}");
    }
}

/// Returns the newest requests of these phases, and the scores among them, in the order of their times.
fn read(dir: PathBuf, phases: &[String]) -> Vec<Observation> {
    let signs =
        Vec::from_iter(phases.iter().map(String::as_str).chain([r#""type":"feedback""#]).map(Finder::new));
    let mut observations = Vec::new();
    let mut lines = 0;
    let read = for_each_line_newest_first(&[dir], |_, raw_line| {
        let line = raw_line.bytes().ok().filter(|line| signs.iter().any(|sign| sign.find(line).is_some()));
        match line.and_then(|line| LineView::parse(str::from_utf8(line).ok()?).ok()) {
            Some(LineView::Request(request)) => observations.extend(Observation::of_logged_request(&request)),
            Some(LineView::Feedback(feedback)) => {
                observations.extend(Observation::of_logged_score(&feedback))
            }
            _ => {}
        }
        lines += 1;
        if lines < MAX_LINES && observations.len() < MAX_OBSERVATIONS {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    });
    if let Err(error) = read {
        tracing::warn!("the guards start without the evidence in the log: {error}");
    }
    observations.sort_by_key(Observation::time);
    observations
}
