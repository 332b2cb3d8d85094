//! Judges lines against the chain. It reads no file: the caller feeds it the pieces in order.

mod checkpoints;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::Deserialize;

use self::checkpoints::Checkpoints;
pub use self::verdict::Verdict;
use self::verdict::{Kind, Spot};
use super::chain::{self, ChainKey, Link};
use super::reader::{Piece, Place};

pub struct Verifier {
    keys: Vec<ChainKey>,
    digest_keys: Vec<blake3::Hash>,
    content: Option<ReadContent>,
    checkpoints: Checkpoints,
    file: PathBuf,
    /// The segment being read.
    run: Option<Run>,
    /// Each segment's first `seq` and last line.
    seen: BTreeMap<String, (u64, Link, Spot)>,
    /// The predecessors that segments name.
    named: Vec<(Link, Spot)>,
    deleted: BTreeSet<String>,
    /// Retention's latest cut-off in each folder. It speaks for deletions whose own lines have been deleted since.
    horizons: BTreeMap<PathBuf, Timestamp>,
    stopped: BTreeSet<String>,
    /// A start that is killed before it compresses such a segment leaves it to be noted again.
    crashed: BTreeSet<String>,
    verdict: Verdict,
}

/// Gives the bytes of the file that a `content` line names.
type ReadContent = Box<dyn Fn(&str) -> io::Result<Vec<u8>>>;

struct Run {
    /// `None` where no line can be judged, which has been reported.
    key: Option<ChainKey>,
    first: u64,
    end: Link,
    /// The line before had no hash, so the next cannot be judged.
    blind: bool,
    spot: Spot,
}

#[derive(Deserialize)]
struct Stamp {
    instance: String,
    seq: u64,
    #[serde(rename = "type")]
    kind: String,
    time: Timestamp,
}

#[derive(Deserialize)]
struct Head {
    segment: String,
    key_id: String,
    previous: Vec<Link>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    lost: u64,
    segment: String,
    before: Option<Timestamp>,
    deleted: Vec<String>,
    file: String,
    digest: String,
}

impl Verifier {
    pub fn new(keys: &[blake3::Hash], content: Option<ReadContent>) -> Self {
        Self {
            keys: keys.iter().map(ChainKey::of).collect(),
            digest_keys: keys.to_vec(),
            content,
            checkpoints: Checkpoints::default(),
            file: PathBuf::new(),
            run: None,
            seen: BTreeMap::new(),
            named: Vec::new(),
            deleted: BTreeSet::new(),
            horizons: BTreeMap::new(),
            crashed: BTreeSet::new(),
            stopped: BTreeSet::new(),
            verdict: Verdict::default(),
        }
    }

    /// The log must reach this line. Call it before [`Self::read`].
    pub fn expect(&mut self, place: Place, checkpoint: Link) {
        self.checkpoints.add(place.into(), checkpoint);
    }

    /// Takes on the faults in the lines of a segment's spare copy, which `other` has read alone.
    pub fn absorb(&mut self, other: Self) {
        self.verdict.absorb(other.verdict);
    }

    pub fn read(&mut self, place: Place, piece: Piece) {
        if self.file.as_os_str() != place.file.as_os_str() {
            self.end_run();
            self.file = place.file.to_owned();
        }
        match piece {
            Piece::Line(line) => self.line(place, line),
            Piece::Damage(why) => self.verdict.add(place, Kind::Unreadable, why),
            Piece::Unfinished => self.verdict.unfinished.push(place.into()),
        }
    }

    fn line(&mut self, place: Place, line: &[u8]) {
        self.verdict.lines += 1;
        let (Some((covered, hash)), Ok(stamp)) = (chain::split(line), serde_json::from_slice::<Stamp>(line))
        else {
            self.run.iter_mut().for_each(|run| run.blind = true);
            return self.verdict.add(place, Kind::Changed, "this is not a line as the gateway writes them");
        };
        let head = (stamp.kind == "segment").then(|| serde_json::from_slice::<Head>(line).ok()).flatten();
        let (segment, chain) = (String::new(), hash.to_owned());
        let link = Link { instance: stamp.instance, segment, seq: stamp.seq, time: stamp.time, chain };
        let genuine = match (head, &mut self.run) {
            (Some(head), _) => self.begin(place, covered, &link, head),
            (None, Some(run)) => run.follow(place, covered, &link, &mut self.verdict),
            (None, None) => {
                self.verdict.add(place, Kind::Removed, "the segment's first line is not before this one");
                self.run =
                    Some(Run { key: None, first: link.seq, end: link, blind: false, spot: place.into() });
                return;
            }
        };
        for (checkpoint, spot) in self.checkpoints.take(&link) {
            match checkpoint.chain == link.chain {
                true => self.verdict.checkpoints += 1,
                false => self.verdict.add(
                    place,
                    Kind::Changed,
                    format!("the checkpoint at {spot} has another hash"),
                ),
            }
        }
        if genuine {
            self.believe(place, &stamp.kind, link.instance, line);
        }
    }

    fn begin(&mut self, place: Place, covered: &[u8], link: &Link, head: Head) -> bool {
        self.end_run();
        self.verdict.segments += 1;
        let proven = self.keys.iter().find(|key| key.hash("", covered) == link.chain);
        let key = proven.or_else(|| self.keys.iter().find(|key| key.id() == head.key_id)).copied();
        match (proven, key) {
            (Some(_), _) if self.seen.contains_key(&head.segment) => {
                self.verdict.add(place, Kind::Reordered, "this segment appears for the second time");
            }
            (Some(_), _) => self.named.extend(head.previous.into_iter().map(|link| (link, place.into()))),
            (None, Some(_)) => self.verdict.add(place, Kind::Changed, verdict::CHANGED),
            (None, None) => {
                self.verdict.without_key += 1;
                let message = format!("this segment's key, {:.16}, is not among those given", head.key_id);
                self.verdict.add(place, Kind::UnknownKey, message);
            }
        }
        let end = Link { segment: head.segment, ..link.clone() };
        self.run = Some(Run { key, first: link.seq, end, blind: false, spot: place.into() });
        proven.is_some()
    }

    fn believe(&mut self, place: Place, kind: &str, instance: String, line: &[u8]) {
        let details = || serde_json::from_slice::<Details>(line).unwrap_or_default();
        match kind {
            "request" => self.verdict.requests += 1,
            "gap" => self.verdict.lost += details().lost,
            "unclean_stop" => drop(self.crashed.insert(details().segment)),
            "stop" => drop(self.stopped.insert(instance)),
            "retention" => {
                let Details { before, deleted, .. } = details();
                let horizon = self.horizons.entry(Spot::from(place).folder()).or_default();
                *horizon = before.unwrap_or_default().max(*horizon);
                self.deleted.extend(deleted);
            }
            "content" => self.compare_content(place, &details()),
            _ => {}
        }
    }

    fn compare_content(&mut self, place: Place, Details { file, digest, .. }: &Details) {
        let Some(read) = &self.content else { return };
        let problems = self.verdict.problem_count;
        match read(file) {
            Ok(bytes) if self.digest_keys.iter().any(|key| super::digest(key, &bytes) == *digest) => {
                self.verdict.content_files += 1;
            }
            Ok(_) => self.verdict.add(place, Kind::Changed, format!("{file} does not match its digest")),
            // Erasure is allowed.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => self.verdict.add(place, Kind::Unreadable, format!("{file}: {error}")),
        }
        self.verdict.content_faults += self.verdict.problem_count - problems;
    }

    fn end_run(&mut self) {
        if let Some(Run { first, end, spot, .. }) = self.run.take() {
            self.seen.entry(end.segment.clone()).or_insert((first, end, spot));
        }
    }

    pub fn finish(mut self) -> Verdict {
        self.end_run();
        let Self { mut verdict, seen, named, deleted, horizons, stopped, crashed, checkpoints, .. } = self;
        // One replica's retention says nothing about another's folder. Where none is known, any may have held it.
        let expired = |link: &Link, near: Option<&Spot>| {
            let horizon = near.map_or(horizons.values().max(), |spot| horizons.get(&spot.folder()));
            deleted.contains(&link.segment) || Some(&link.time) < horizon
        };
        for (link, spot) in &named {
            match seen.get(&link.segment) {
                Some((_, end, _)) if end.seq == link.seq && end.chain == link.chain => {}
                Some((_, end, last)) if end.seq < link.seq => verdict.cut_off(last, end.seq, link.seq, spot),
                Some((_, _, last)) => {
                    verdict.add(last.clone(), Kind::Changed, format!("{spot} names another last line"));
                }
                None if expired(link, Some(spot)) => {}
                None => {
                    let message = format!("the segment before this one, {}, is missing", link.segment);
                    verdict.add(spot.clone(), Kind::Removed, message);
                }
            }
        }
        // Names sort by age within an instance, so its last segment wins.
        let ends: BTreeMap<_, _> = seen.values().map(|(_, end, spot)| (&end.instance, (end, spot))).collect();
        for (link, spot) in checkpoints.unmet() {
            let holds = |(first, end, _): &(u64, Link, Spot)| {
                end.instance == link.instance && (*first..=end.seq).contains(&link.seq)
            };
            let was_there = seen.contains_key(&link.segment) || seen.values().any(holds);
            match ends.get(&link.instance) {
                end if expired(link, end.map(|(_, last)| *last)) && !was_there => {}
                Some((end, last)) if end.seq < link.seq => verdict.cut_off(last, end.seq, link.seq, spot),
                _ => {
                    let message = format!(
                        "the log lacks this checkpoint's line, seq {} of {}",
                        link.seq, link.instance
                    );
                    verdict.add(spot.clone(), Kind::Removed, message);
                }
            }
        }
        let continued: BTreeSet<_> = named.iter().map(|(link, _)| &link.segment).collect();
        let open = ends
            .values()
            .filter(|(end, _)| !stopped.contains(&end.instance) && !continued.contains(&end.segment));
        verdict.open_ends = open.map(|(_, spot)| (*spot).clone()).collect();
        verdict.ends = ends.into_values().map(|(end, _)| end.clone()).collect();
        verdict.unclean_stops = crashed.len() as u64;
        verdict.deleted_segments = deleted.iter().filter(|name| !seen.contains_key(*name)).count();
        verdict.sorted()
    }
}

impl Run {
    /// Whether the line is proven. After a fault it goes on from the line's own hash, to find the next.
    fn follow(&mut self, place: Place, covered: &[u8], link: &Link, verdict: &mut Verdict) -> bool {
        let proven = self.key.is_some_and(|key| key.hash(&self.end.chain, covered) == link.chain);
        let (due, blind) = (self.end.seq.saturating_add(1), std::mem::take(&mut self.blind));
        if !proven && !blind && self.key.is_some() {
            if link.seq < due || link.instance != self.end.instance {
                verdict.out_of_order(place, link.seq, self.end.seq);
                return false;
            }
            match link.seq == due {
                true => verdict.add(place, Kind::Changed, verdict::CHANGED),
                false => verdict.missing(place, due..link.seq),
            }
        }
        (self.end.seq, self.end.time, self.spot.line) = (link.seq, link.time, place.line);
        self.end.chain.clone_from(&link.chain);
        proven
    }
}
