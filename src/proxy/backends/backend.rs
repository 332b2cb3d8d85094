//! One backend, as requests and its watcher share it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use prometheus::IntGauge;
use tokio::sync::{Notify, Semaphore, watch};

use super::pulse::{Pulse, Signs};
use super::{BackendInfo, Desk, Fleet, Member, lock};
use crate::core::config::{BaseUrl, Pool};
use crate::core::drift::{BypassLedger, ReplySample, ReplyStats, RunningSettings};
use crate::core::engine::{EngineFamily, Outcome, Route, Surface};
use crate::core::record::RequestRecord;
use crate::core::routing::BackendId;
use crate::core::sampling::WarningCode;

/// How long an error waits for the health check that it has prompted.
const VERDICT: Duration = Duration::from_secs(1);

pub struct Backend {
    pub id: BackendId,
    pub pool: String,
    /// In records, metrics and findings.
    pub name: String,
    pub url: BaseUrl,
    /// Its pool's settings, without the list of backends.
    pub config: Pool,
    pub in_flight: IntGauge,
    view: watch::Sender<View>,
    desk: Arc<Desk>,
    /// Grows while replies bring output.
    work: AtomicU64,
    /// Brings the next health check forward.
    pub(super) suspicion: Notify,
    /// When the last health check to have ended began.
    pub(super) checked: watch::Sender<Instant>,
    /// These two outlive a reload that changes its pool's settings.
    pub(super) history: Arc<Mutex<History>>,
    /// During such a reload it has two watchers, whose readings must not overtake each other.
    pub(super) turn: Arc<Semaphore>,
    /// The same backend under the pool's earlier settings.
    former: Weak<Self>,
    retired: AtomicBool,
}

/// What time and traffic have shown.
#[derive(Default)]
pub(super) struct History {
    pub ledger: BypassLedger,
    pub replies: ReplyStats,
    /// The last sign of which start of the engine this is.
    pub incarnation: Option<u64>,
    /// The last value that was read of each setting.
    pub known: Option<RunningSettings>,
    /// What it ran with before its settings changed, and when they did.
    pub earlier: Option<(RunningSettings, Instant)>,
    pub last_mismatch: Option<Instant>,
    /// Why the last look under a reload's new settings failed.
    pub unreadable: Option<String>,
}

#[derive(Clone, Default)]
pub struct View {
    /// It has drifted, and its pool sends nothing to such a backend.
    pub excluded: bool,
    pub health: Health,
    signs: Signs,
    /// From the last good look; `None` if it has never answered.
    pub seen: Option<Arc<BackendInfo>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Unchecked,
    Up,
    Down,
}

impl View {
    pub fn is_up(&self) -> bool {
        self.health == Health::Up
    }

    pub fn takes_requests(&self) -> bool {
        self.is_up() && !self.excluded
    }

    pub fn pulse(&self) -> Pulse {
        self.signs.pulse()
    }
}

impl Backend {
    pub(super) fn new(
        pool: &str,
        member: Member,
        config: &Pool,
        fleet: &Fleet,
        former: Option<&Arc<Self>>,
    ) -> Self {
        Self {
            id: member.id(),
            pool: pool.to_owned(),
            config: Pool { backends: Vec::new(), ..config.clone() },
            in_flight: fleet.metrics.in_flight(pool, &member.name),
            name: member.name,
            url: member.url,
            desk: fleet.desk.clone(),
            view: watch::Sender::default(),
            work: AtomicU64::new(0),
            suspicion: Notify::new(),
            checked: watch::Sender::new(Instant::now()),
            history: former.map(|former| former.history.clone()).unwrap_or_default(),
            turn: former.map_or_else(|| Arc::new(Semaphore::new(1)), |former| former.turn.clone()),
            former: former.map(Arc::downgrade).unwrap_or_default(),
            retired: AtomicBool::new(false),
        }
    }

    pub fn view(&self) -> View {
        self.view.borrow().clone()
    }

    /// The prefill that we take it to have before it.
    pub fn pending_tokens(&self) -> u64 {
        self.desk.tell(|scheduler, _| scheduler.pending(self.id))
    }

    /// A request could not connect. It gets no more until its watcher has seen it up.
    pub fn refused_connection(&self) {
        self.set_health(Health::Down);
    }

    /// A request broke off, which may be the request's own doing.
    pub fn suspect(&self) {
        self.suspicion.notify_one();
    }

    /// New requests go elsewhere if they can, until it has passed its next health check.
    pub fn doubt(&self) {
        self.change_signs(|signs| signs.answering = signs.answering.max(Pulse::Late));
    }

    /// Whether a health check, made now, takes it out.
    pub async fn proves_down(&self) -> bool {
        let (now, mut checked) = (Instant::now(), self.checked.subscribe());
        self.suspect();
        tokio::time::timeout(VERDICT, checked.wait_for(|&began| began >= now)).await.ok();
        !self.view.borrow().is_up()
    }

    /// It is up, and no reload has replaced it.
    pub fn is_in_service(&self) -> bool {
        self.view.borrow().is_up() && !self.is_retired()
    }

    /// It has had no good look yet, and serves on under the pool's earlier settings.
    pub(super) fn awaits_handover(&self) -> bool {
        let is_unchecked = self.view.borrow().health == Health::Unchecked;
        is_unchecked && self.former.upgrade().is_some_and(|former| former.is_in_service())
    }

    pub fn pulse(&self) -> Pulse {
        self.view.borrow().pulse()
    }

    pub fn is_cut_off(&self) -> bool {
        self.desk.is_closed()
    }

    pub fn note_work(&self) {
        self.work.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn work(&self) -> u64 {
        self.work.load(Ordering::Relaxed)
    }

    pub(super) fn family(&self) -> Option<EngineFamily> {
        Some(self.view.borrow().seen.as_ref()?.running.family)
    }

    pub(super) fn change_signs(&self, change: impl FnOnce(&mut Signs)) {
        self.view.send_if_modified(|view| {
            let before = view.signs;
            change(&mut view.signs);
            if view.signs != before {
                self.tell_scheduler(view);
            }
            view.signs != before
        });
    }

    pub(super) async fn is_down(&self) {
        self.view.subscribe().wait_for(|view| !view.is_up()).await.ok();
    }

    pub(super) async fn first_look(&self) {
        self.view.subscribe().wait_for(|view| view.health != Health::Unchecked).await.ok();
    }

    pub(super) fn is_under(&self, config: &Pool) -> bool {
        self.config == Pool { backends: Vec::new(), ..config.clone() }
    }

    pub(super) fn set_health(&self, health: Health) {
        self.view.send_if_modified(|view| {
            let before = std::mem::replace(&mut view.health, health);
            self.tell_scheduler(view);
            before != health
        });
    }

    pub(super) fn set_seen(&self, seen: Arc<BackendInfo>) {
        let excluded = seen.is_excluded_from(&self.config);
        self.view.send_modify(|view| {
            (view.health, view.seen, view.excluded) = (Health::Up, Some(seen), excluded);
            self.tell_scheduler(view);
        });
    }

    /// While the view is locked, so that no request finds the two at odds.
    fn tell_scheduler(&self, view: &View) {
        if !self.is_retired() {
            self.desk.tell(|scheduler, now| {
                scheduler.set_up(now, self.id, view.takes_requests());
                scheduler.set_degraded(self.id, view.pulse() > Pulse::Steady);
            });
        }
    }

    /// Learns from a finished request. Where the engine leaves out a count of 0 cached tokens, puts it in.
    pub fn note(&self, record: &mut RequestRecord, seen: &BackendInfo, route: &Route, names_mode: bool) {
        let mut history = lock(&self.history);
        if record.outcome == Outcome::Ok {
            history.ledger.answered();
        }
        if names_mode {
            let warning =
                record.warnings.iter().find(|warning| warning.code == WarningCode::OtherModesProfile);
            history.replies.note_mode(warning.map(|warning| warning.message.as_str()));
        }
        let Some((prompt, routing)) = record.usage.prompt_tokens.zip(record.route.as_ref()) else { return };
        if route.omits_zero_cached && seen.reports_cached.unwrap_or(history.replies.have_reported()) {
            record.usage.cached_tokens.get_or_insert(0);
        }
        history.replies.note(&ReplySample {
            prompt,
            cached: record.usage.cached_tokens,
            predicted: routing.predicted_cached_tokens,
            needs_flag: matches!(record.surface, Surface::Chat | Surface::Completions),
            block_size: seen.block_size(),
        });
    }

    /// Whether traffic around the gateway would show.
    pub fn shows_bypass(&self, fleet: &Fleet) -> bool {
        let hears_all = fleet.unheard().is_none_or(|until| until < fleet.epoch.elapsed());
        hears_all && !self.config.shared && lock(&self.history).ledger.sees_requests()
    }

    pub(super) fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Relaxed)
    }

    /// For its watcher, whose own reference does not count. Requests outlive the reload that retires it.
    pub(super) fn is_in_use(self: &Arc<Self>) -> bool {
        !self.is_retired() || Arc::strong_count(self) > 1
    }
}
