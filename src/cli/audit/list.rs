//! `tokenweir audit list`. Rows go out as they are read, so the first one sets the columns' widths.

use std::borrow::Cow;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::time::Duration;

use super::filter::RequestFilter;
use super::scan::{RequestScanner, ShownValues};
use super::{LogSources, out};
use crate::cli::{CommandResult, printable};
use crate::core::record::view::{RequestView, Text};
use crate::proxy::audit::{LineLocation, LogFollower, RawLine, for_each_line};

/// Each column's heading and least width.
const COLUMNS: [(&str, usize); 11] = [
    ("time", 24),
    ("id", 26),
    ("model", 16),
    ("status", 6),
    ("outcome", 13),
    ("temp", 5),
    ("top_p", 5),
    ("top_k", 5),
    ("ms", 6),
    ("key", 10),
    ("arms and warnings", 0),
];
const MAX_WIDTH: usize = 64;
const FOLLOW_EVERY: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    log: LogSources,
    /// Go on listing requests as they end, until Ctrl-C
    #[arg(long, short)]
    follow: bool,
    /// Print each record's line as it is
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    filter: RequestFilter,
}

pub fn run(Args { log, filter, follow, json }: Args) -> CommandResult {
    let log = log.open()?;
    let mut scanner = RequestScanner::new(filter, &log)?;
    let dirs = log.dirs;
    let mut out = out();
    let mut follower = LogFollower::default();
    let mut listed = 0_u64;
    let mut widths = None;
    loop {
        let visit = |location: LineLocation, raw_line: RawLine| {
            if follow && matches!(raw_line, RawLine::Unfinished) {
                return ControlFlow::Continue(());
            }
            scanner.scan(location, raw_line, |line, request, values| {
                listed += 1;
                if json {
                    return writeln!(out, "{line}");
                }
                write_row(&mut out, request, values, &mut widths)
            })
        };
        if follow {
            let _ = follower.catch_up(&dirs, visit)?;
        } else {
            for_each_line(&dirs, visit)?;
        }
        let written = scanner.take_written().and_then(|()| out.flush());
        if !follow && listed == 0 {
            eprintln!("no request matches");
        }
        if !follow || written.is_err() {
            return scanner.finish(written);
        }
        std::thread::sleep(FOLLOW_EVERY);
    }
}

/// Writes a request's row. The first call sets `widths`, and writes the headings.
fn write_row(
    out: &mut impl Write,
    request: &RequestView,
    values: &ShownValues,
    widths: &mut Option<Vec<usize>>,
) -> io::Result<()> {
    let status = request.status.map(|status| status.to_string());
    let duration = request.duration_ms.map(|time| (time.round() as u64).to_string());
    let [temperature, top_p, top_k] = values.each_ref().map(|value| value.as_deref().unwrap_or("?"));
    let surface = (request.model.is_none() && !request.surface.as_str().is_empty())
        .then(|| format!("({})", request.surface.as_str()));
    let cells = [
        &*request.time,
        &request.id,
        surface.as_deref().unwrap_or(or_dash(&request.model)),
        status.as_deref().unwrap_or("-"),
        request.outcome.as_str(),
        temperature,
        top_p,
        top_k,
        duration.as_deref().unwrap_or("-"),
        or_dash(&request.key),
    ];
    let widths = match widths {
        Some(widths) => widths,
        None => widths.insert(write_headings(out, &cells)?),
    };
    let mut padding = 0;
    let mut cell = |parts: &[&str], width: usize| {
        out.write_all(&[b' '; MAX_WIDTH + 2][..padding])?;
        padding = width.saturating_sub(parts[0].chars().count()) + 2;
        parts.iter().try_for_each(|part| out.write_all(terminal_safe(part).as_bytes()))
    };
    for (text, width) in cells.iter().zip(widths) {
        cell(&[text], *width)?;
    }
    for (experiment, arm) in request.arms() {
        cell(&[experiment, "=", arm], 0)?;
    }
    if let Some(mirror) = &request.mirror {
        cell(&["copy for ", &mirror.name], 0)?;
    }
    for warning in &request.warnings {
        cell(&[warning.code.as_str()], 0)?;
    }
    out.write_all(b"\n")
}

fn write_headings(out: &mut impl Write, first: &[&str]) -> io::Result<Vec<usize>> {
    let needs = first.iter().map(|cell| cell.chars().count()).chain([0]);
    let widths: Vec<_> =
        COLUMNS.iter().zip(needs).map(|((_, least), need)| need.clamp(*least, MAX_WIDTH)).collect();
    let head: String =
        COLUMNS.iter().zip(&widths).map(|((name, _), width)| format!("{name:width$}  ")).collect();
    writeln!(out, "{}", head.trim_end()).map(|()| widths)
}

fn or_dash<'t>(text: &'t Option<Text>) -> &'t str {
    text.as_deref().unwrap_or("-")
}

/// Does what `printable` does, without a copy of text that is plain ASCII.
fn terminal_safe(text: &str) -> Cow<'_, str> {
    // Unlike `all`, a fold has no early exit, so it can be vectorized.
    let plain = text.bytes().fold(true, |plain, byte| plain & (b' '..=b'~').contains(&byte));
    if plain { text.into() } else { printable(text).into() }
}
