//! What the benchmark prints, as Markdown.

use std::num::NonZeroUsize;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::case::Contender;
use crate::contest::{Comparison, Metric, OURS, Runs, peers};
use tokenweir::unstable::routing::QueueOrder;
use tokenweir::unstable::simulate::hardware::Hardware;

/// Light, medium and near saturation, as shares of the knee.
const LOADS: [f64; 3] = [0.5, 0.75, 1.0];
const OVERLOAD: f64 = 1.2;
/// A backend's cache holds about six sessions of the coding trace.
const SESSION_LOADS: [f64; 4] = [4.5, 7.0, 10.0, 14.0];
const OTHER_HARDWARE: [(&str, Hardware); 2] = [
    ("32B on two H100s", Hardware::H100X2_32B),
    (
        "8B, 4 times the cache",
        Hardware { cache_tokens: 4 * Hardware::H100_8B.cache_tokens, ..Hardware::H100_8B },
    ),
];

const TTFT: Metric = |figures| figures.ttft.mean;
const P50: Metric = |figures| figures.ttft.p50;
const P99: Metric = |figures| figures.ttft.p99;
const WORST: Metric = |figures| figures.ttft.max;
const TPOT: Metric = |figures| figures.tpot.mean;
const END_TO_END: Metric = |figures| figures.end_to_end.mean;
const RATE: Metric = |figures| figures.rate;
const HITS: Metric = |figures| figures.hit_ratio;
const IMBALANCE: Metric = |figures| figures.imbalance;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Table {
    /// The main figures over the best peer's
    Summary,
    /// Every figure at the knee over the best peer's, with the tails
    Knee,
    /// The same at light and medium load
    Below,
    /// Each router's own figures at the knee
    Routers,
    /// HRRN against first come first served, beyond the knee
    Overload,
    /// Requests that are not streamed against those that are
    Unstreamed,
    /// A larger model and a larger cache, at the middle fleet size
    Hardware,
    /// Agents' turns a second, as their sessions outgrow the caches
    Sessions,
}

type Row = Vec<String>;
/// The rows for one contest, given its knee.
type Rows = fn(&Comparison, f64) -> Vec<Row>;

impl Table {
    pub fn render(self, contests: &[Comparison], threads: NonZeroUsize) -> String {
        let (caption, head, rows) = self.parts();
        let mut sizes = Vec::from_iter(contests.iter().map(|contest| contest.backends));
        sizes.sort_unstable();
        let wanted = |contest: &&Comparison| match self {
            Self::Hardware => contest.backends == sizes[sizes.len() / 2],
            Self::Sessions => contest.workload.is_closed,
            _ => true,
        };
        let contests = Vec::from_iter(contests.iter().filter(wanted));
        let lines = in_parallel(&contests, threads, |contest| {
            let no_knee = || vec![vec!["no peer has a highest load that meets the objective".to_owned()]];
            let rows = contest.knee().map_or_else(no_knee, |knee| rows(contest, knee));
            let line = |row: &Row| {
                format!("| {} | {} | {} |\n", contest.workload.name, contest.backends, row.join(" | "))
            };
            rows.iter().map(line).collect()
        });
        let rule = "---|".repeat(head.split('|').count() + 2);
        format!("{caption}\n\n| Workload | Backends | {head} |\n|{rule}\n{lines}")
    }

    fn parts(self) -> (&'static str, &'static str, Rows) {
        const RATIOS: &str = "Load | Mean TTFT | p50 | p99 | Worst | TPOT | End-to-end | Hit / pooled | Hit / infinite | Imbalance";
        match self {
            Self::Summary => (
                "Summary: tokenweir over the best peer for each figure. The hit ratio is over a pooled cache's, \
                 at the worst of three loads. The knee is for each backend.",
                "Knee | Mean TTFT at the knee | End-to-end at the knee | SLO rate | Hit / pooled | \
                 Mean TTFT up to 75% load | Worst TTFT at the knee",
                summary,
            ),
            Self::Knee => {
                ("At the knee: tokenweir over the best peer for each figure.", RATIOS, |contest, knee| {
                    vec![ratios(contest, knee, 1.0)]
                })
            }
            Self::Below => {
                ("Below the knee: tokenweir over the best peer for each figure.", RATIOS, |contest, knee| {
                    LOADS[..2].iter().map(|&share| ratios(contest, knee, share)).collect()
                })
            }
            Self::Routers => (
                "Each router at the knee. The SLO rate is over the knee.",
                "Router | SLO rate | Hit ratio | TTFT mean / p99 / worst (s) | TPOT (ms) | End-to-end (s) | Imbalance",
                routers,
            ),
            Self::Overload => (
                "At 1.2 times the knee: TTFT mean / p99 / worst (s), and the requests shed in all seeds.",
                "Best peer | No queue | FCFS | HRRN | Mean, HRRN against FCFS | Shed: FCFS / HRRN",
                overload,
            ),
            Self::Unstreamed => (
                "Nothing streamed over all streamed, both through tokenweir. TTFT is the engine's.",
                "Mean TTFT at 75% load | Mean TTFT at the knee | End-to-end at the knee | \
                 Time to finish at 1.2 times the knee | Shed",
                unstreamed,
            ),
            Self::Hardware => (
                "Other hardware, each at its own knee: tokenweir over the best peer for each figure.",
                "Hardware | Knee | SLO rate | Mean TTFT at 75% load | Mean TTFT at the knee | Worst | TPOT | End-to-end",
                other_hardware,
            ),
            Self::Sessions => (
                "A closed loop: tokenweir beside the peer with the most turns a second.",
                "Sessions a backend | Best peer | Turns a second, over its | Hit ratio, ours / its | \
                 TTFT mean / p99 / worst (s), ours | Its | Shed",
                sessions,
            ),
        }
    }
}

fn summary(contest: &Comparison, knee: f64) -> Vec<Row> {
    let hits =
        LOADS.map(|share| of_pooled(&contest.at(OURS, share * knee))).into_iter().fold(f64::NAN, f64::min);
    let below = LOADS[..2].iter().map(|share| contest.ratio(share * knee, TTFT)).fold(0.0, f64::max);
    let [mean, end_to_end, worst] = [TTFT, END_TO_END, WORST].map(|metric| contest.ratio(knee, metric));
    vec![[knee, mean, end_to_end, rate_over_best_peer(contest, knee), hits, below, worst].map(number).into()]
}

fn ratios(contest: &Comparison, knee: f64, share: f64) -> Row {
    let ours = contest.at(OURS, share * knee);
    let against_peers =
        [TTFT, P50, P99, WORST, TPOT, END_TO_END].map(|metric| contest.ratio(share * knee, metric));
    let infinite = ours.mean(|figures| figures.infinite_hit_ratio.unwrap_or(f64::NAN));
    let own = [of_pooled(&ours), ours.mean(HITS) / infinite, ours.mean(IMBALANCE)];
    [share].into_iter().chain(against_peers).chain(own).map(number).collect()
}

fn routers(contest: &Comparison, knee: f64) -> Vec<Row> {
    let row = |contender: Contender| {
        let runs = contest.at(contender, knee);
        vec![
            contender.to_string(),
            number(rate(contest, contender, knee)),
            format!("{:.1}%", 100.0 * runs.mean(HITS)),
            ttft(|metric| runs.mean(metric)),
            format!("{:.0}", 1e3 * runs.mean(TPOT)),
            format!("{:.1}", runs.mean(END_TO_END)),
            number(runs.mean(IMBALANCE)),
        ]
    };
    peers().chain([OURS]).map(row).collect()
}

fn overload(contest: &Comparison, knee: f64) -> Vec<Row> {
    let load = OVERLOAD * knee;
    let [off, fcfs, hrrn] = [QueueOrder::Off, QueueOrder::Fcfs, QueueOrder::Hrrn]
        .map(|order| contest.at(Contender::Tokenweir(order), load));
    let mut row = vec![ttft(|metric| contest.best_peer(load, metric))];
    row.extend([&off, &fcfs, &hrrn].map(|runs| ttft(|metric| runs.mean(metric))));
    row.push(format!("{:+.0}%", 100.0 * (hrrn.mean(TTFT) / fcfs.mean(TTFT) - 1.0)));
    row.push(format!("{} / {}", fcfs.shed(), hrrn.shed()));
    vec![row]
}

fn unstreamed(contest: &Comparison, knee: f64) -> Vec<Row> {
    let whole = |share: f64| contest.at(Contender::Unstreamed, share * knee);
    let ratio = |(share, metric)| whole(share).mean(metric) / contest.at(OURS, share * knee).mean(metric);
    let ratios =
        [(0.75, TTFT), (1.0, TTFT), (1.0, END_TO_END), (OVERLOAD, |figures| figures.span)].map(ratio);
    let shed: usize = [0.75, 1.0, OVERLOAD].map(|share| whole(share).shed()).iter().sum();
    vec![ratios.into_iter().map(number).chain([shed.to_string()]).collect()]
}

fn other_hardware(contest: &Comparison, _: f64) -> Vec<Row> {
    let row = |(name, hardware): (&str, _)| {
        let contest = Comparison { hardware, ..*contest };
        let figures = contest.knee().into_iter().flat_map(|knee| {
            let at_knee = [TTFT, WORST, TPOT, END_TO_END].map(|metric| contest.ratio(knee, metric));
            [knee, rate_over_best_peer(&contest, knee), contest.ratio(0.75 * knee, TTFT)]
                .into_iter()
                .chain(at_knee)
        });
        [name.to_owned()].into_iter().chain(figures.map(number)).collect()
    };
    OTHER_HARDWARE.map(row).into()
}

fn sessions(contest: &Comparison, _: f64) -> Vec<Row> {
    let row = |load: f64| {
        let runs = peers().map(|peer| (peer, contest.at(peer, load)));
        let (peer, theirs) = runs.max_by(|a, b| a.1.mean(RATE).total_cmp(&b.1.mean(RATE)))?;
        let ours = contest.at(OURS, load);
        let mut row = vec![load.to_string(), peer.to_string(), number(ours.mean(RATE) / theirs.mean(RATE))];
        row.push(format!("{:.1}% / {:.1}%", 100.0 * ours.mean(HITS), 100.0 * theirs.mean(HITS)));
        row.extend([&ours, &theirs].map(|runs| ttft(|metric| runs.mean(metric))));
        row.push(ours.shed().to_string());
        Some(row)
    };
    SESSION_LOADS.into_iter().filter_map(row).collect()
}

fn rate(contest: &Comparison, contender: Contender, knee: f64) -> f64 {
    contest.highest_load(contender).map_or(f64::NAN, |load| load / knee)
}

fn rate_over_best_peer(contest: &Comparison, knee: f64) -> f64 {
    rate(contest, OURS, knee) / peers().map(|peer| rate(contest, peer, knee)).fold(f64::NAN, f64::max)
}

fn of_pooled(runs: &Runs) -> f64 {
    runs.mean(HITS) / runs.mean(|figures| figures.pooled_hit_ratio.unwrap_or(f64::NAN))
}

fn ttft(of: impl Fn(Metric) -> f64) -> String {
    format!("{:.2} / {:.1} / {:.0}", of(TTFT), of(P99), of(WORST))
}

fn number(value: f64) -> String {
    if value.is_finite() { format!("{value:.2}") } else { "-".to_owned() }
}

/// Renders all items on several threads, and returns their texts in order.
fn in_parallel<T: Sync>(items: &[T], threads: NonZeroUsize, text: impl Fn(&T) -> String + Sync) -> String {
    let texts = vec![OnceLock::new(); items.len()];
    let next = AtomicUsize::new(0);
    let work = || {
        while let nth = next.fetch_add(1, Ordering::Relaxed)
            && let Some(item) = items.get(nth)
        {
            texts[nth].get_or_init(|| text(item));
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..threads.get() {
            scope.spawn(work);
        }
    });
    texts.into_iter().filter_map(OnceLock::into_inner).collect()
}
