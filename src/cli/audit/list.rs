//! `tokenweir audit list`. Rows go out as they are read, so the columns have fixed widths.

use std::borrow::Cow;
use std::io::{self, Write};
use std::time::Duration;

use super::filter::{Filter, Sieve, Values};
use super::{Dirs, out};
use crate::audit::row::{Row, Text};
use crate::audit::{Follower, Piece, Place, each_piece};
use crate::cli::{Ran, printable};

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
    let mut listed = 0_u64;
    loop {
        let visit = |place: Place, piece: Piece| {
            if follow && matches!(piece, Piece::Unfinished) {
                return std::ops::ControlFlow::Continue(());
            }
            sieve.sift(place, piece, |line, row, values| {
                listed += 1;
                if json {
                    return writeln!(out, "{line}");
                }
                if listed == 1 {
                    let head: String = HEAD.iter().map(|(name, width)| format!("{name:width$}  ")).collect();
                    writeln!(out, "{}", head.trim_end())?;
                }
                write_row(&mut out, row, values)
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

fn write_row(out: &mut impl Write, row: &Row, values: &Values) -> io::Result<()> {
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
    let mut padding = 0;
    let mut cell = |parts: &[&str], width: usize| {
        out.write_all(&[b' '; 32][..padding])?;
        padding = width.saturating_sub(parts[0].chars().count()) + 2;
        parts.iter().try_for_each(|part| out.write_all(safe(part).as_bytes()))
    };
    cells.iter().zip(HEAD).try_for_each(|(text, (_, width))| cell(&[text], width))?;
    row.arms().try_for_each(|(experiment, arm)| cell(&[experiment, "=", arm], 0))?;
    row.warnings.iter().try_for_each(|warning| cell(&[&warning.code.0], 0))?;
    out.write_all(b"\n")
}

fn or_dash<'t>(text: &'t Option<Text>) -> &'t str {
    text.as_ref().map_or("-", |text| &text.0)
}

fn safe(text: &str) -> Cow<'_, str> {
    let plain = text.bytes().fold(true, |plain, byte| plain & (b' '..=b'~').contains(&byte));
    if plain { text.into() } else { printable(text).into() }
}
