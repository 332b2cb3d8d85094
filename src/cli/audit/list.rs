//! `tokenweir audit list`. Rows go out as they are read, so the first one sets the columns' widths.

use std::borrow::Cow;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::time::Duration;

use super::filter::{Filter, Sieve, Values};
use super::{Dirs, out};
use crate::cli::{Ran, printable};
use crate::proxy::audit::row::{Row, Text};
use crate::proxy::audit::{Follower, Piece, Place, each_piece};

const HEAD: [(&str, usize); 11] = [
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
    dirs: Dirs,
    #[command(flatten)]
    filter: Filter,
    /// Go on listing requests as they end, until Ctrl-C
    #[arg(long, short)]
    follow: bool,
    /// Print each record's line as it is
    #[arg(long)]
    json: bool,
}

pub fn run(Args { dirs: Dirs { dirs }, filter, follow, json }: Args) -> Ran {
    let (mut sieve, mut out, mut follower) = (Sieve::new(filter), out(), Follower::default());
    let (mut listed, mut widths) = (0_u64, None);
    loop {
        let visit = |place: Place, piece: Piece| {
            if follow && matches!(piece, Piece::Unfinished) {
                return ControlFlow::Continue(());
            }
            sieve.sift(place, piece, |line, row, values| {
                listed += 1;
                if json {
                    return writeln!(out, "{line}");
                }
                write_row(&mut out, row, values, &mut widths)
            })
        };
        match follow {
            true => drop(follower.catch_up(&dirs, visit)?),
            false => each_piece(&dirs, visit)?,
        }
        let written = sieve.take_written().and_then(|()| out.flush());
        if !follow && listed == 0 {
            eprintln!("no request matches");
        }
        if !follow || written.is_err() {
            return sieve.end(written);
        }
        std::thread::sleep(FOLLOW_EVERY);
    }
}

/// The first row, which finds no `widths`, comes after the head.
fn write_row(
    out: &mut impl Write,
    row: &Row,
    values: &Values,
    widths: &mut Option<Vec<usize>>,
) -> io::Result<()> {
    let status = row.status.map(|status| status.to_string());
    let duration = row.duration_ms.map(|time| (time.round() as u64).to_string());
    let [temperature, top_p, top_k] = values.each_ref().map(|value| value.as_deref().unwrap_or("?"));
    let surface = (row.model.is_none() && !row.surface.0.is_empty()).then(|| format!("({})", row.surface.0));
    let cells = [
        &*row.time.0,
        &row.id.0,
        surface.as_deref().unwrap_or(or_dash(&row.model)),
        status.as_deref().unwrap_or("-"),
        &row.outcome.0,
        temperature,
        top_p,
        top_k,
        duration.as_deref().unwrap_or("-"),
        or_dash(&row.key),
    ];
    let widths = match widths {
        Some(widths) => widths,
        None => widths.insert(write_head(out, &cells)?),
    };
    let mut padding = 0;
    let mut cell = |parts: &[&str], width: usize| {
        out.write_all(&[b' '; MAX_WIDTH + 2][..padding])?;
        padding = width.saturating_sub(parts[0].chars().count()) + 2;
        parts.iter().try_for_each(|part| out.write_all(safe(part).as_bytes()))
    };
    cells.iter().zip(widths).try_for_each(|(text, width)| cell(&[text], *width))?;
    row.arms().try_for_each(|(experiment, arm)| cell(&[experiment, "=", arm], 0))?;
    row.warnings.iter().try_for_each(|warning| cell(&[&warning.code.0], 0))?;
    out.write_all(b"\n")
}

fn write_head(out: &mut impl Write, first: &[&str]) -> io::Result<Vec<usize>> {
    let needs = first.iter().map(|cell| cell.chars().count()).chain([0]);
    let widths: Vec<_> =
        HEAD.iter().zip(needs).map(|((_, least), need)| need.clamp(*least, MAX_WIDTH)).collect();
    let head: String =
        HEAD.iter().zip(&widths).map(|((name, _), width)| format!("{name:width$}  ")).collect();
    writeln!(out, "{}", head.trim_end()).map(|()| widths)
}

fn or_dash<'t>(text: &'t Option<Text>) -> &'t str {
    text.as_ref().map_or("-", |text| &text.0)
}

fn safe(text: &str) -> Cow<'_, str> {
    let plain = text.bytes().fold(true, |plain, byte| plain & (b' '..=b'~').contains(&byte));
    if plain { text.into() } else { printable(text).into() }
}
