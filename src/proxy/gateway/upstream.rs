//! Drives a [`ResponseTracker`] with an engine's bytes and the clock, and tells the lease what it shows.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Response, header};
use hyper::body::Body;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::blame::Blame;
use super::body_budget::{MemoryReservation, NEGLIGIBLE};
use super::confirm::Confirmation;
use super::inter_token::InterTokenLatency;
use crate::core::fleet::BackendInfo;
use crate::core::health::{Liveness, PauseSign, PauseState};
use crate::core::journal::AttemptTarget;
use crate::core::legs::PromptLogprobs;
use crate::core::outlier::Attempt;
use crate::core::response::{LONGEST_TICK, Progress, ResponseTracker, TimeoutKind};
use crate::core::retry::{AttemptError, is_refused_in_pause};
use crate::core::routing::RequestEnd;
use crate::proxy::backends::{Backend, Lease};
use crate::proxy::net::{NetError, ReplyBody, root_cause};
use crate::proxy::services::run_blocking_if_large;

/// How long a stream's opening events are held back for a refusal that a lower output limit would mend.
const MAX_WAIT_FOR_REFUSAL: Duration = Duration::from_secs(2);
/// A reply or an event of up to this size is held and read however full `limits.bodies` is.
pub const SMALL_REPLY: usize = 64 << 10;

/// The lease, the tracker and the timer of one attempt, from before it connects.
pub struct ReplyWatch {
    pub lease: Lease,
    tracker: ResponseTracker,
    timer: Pin<Box<Sleep>>,
    arrived: Instant,
    /// The attempt as the outlier detector knows it, if it does.
    pub attempt: Option<Attempt>,
}

/// An engine's reply on its way through the gateway.
pub struct UpstreamResponse {
    watch: ReplyWatch,
    pub headers: HeaderMap,
    body: ReplyBody,
    /// What was known of the backend when the request was sent.
    pub info: Arc<BackendInfo>,
    /// The gateway's uptime when the request was sent.
    pub sent_at: Duration,
    /// Whether the request is in a thinking mode, or asks for one.
    pub has_mode: bool,
    /// The memory of the reply, or of a stream's large event, until the client has it.
    reservation: MemoryReservation,
    pub inter_token: InterTokenLatency,
    pub confirmation: Option<Box<Confirmation>>,
    /// It is `None` if the reply's result has been reported already, or says nothing of the backend.
    pub blame: Option<Box<Blame>>,
    /// What the prefill worker has answered, and this reply lacks.
    prompt_logprobs: Option<Box<PromptLogprobs>>,
}

impl ReplyWatch {
    pub fn new(lease: Lease, tracker: ResponseTracker, arrived: Instant) -> Self {
        Self { timer: Box::pin(sleep(tracker.timeouts.tick())), lease, tracker, arrived, attempt: None }
    }

    pub fn into_lease(self) -> Lease {
        self.lease
    }

    /// Waits for a step of the network. `can_move` tells whether another backend could take the request.
    pub async fn unless_timed_out<T>(
        &mut self,
        step: impl Future<Output = Result<T, NetError>>,
        can_move: &impl Fn() -> bool,
    ) -> Result<T, AttemptError> {
        tokio::select! {
            biased;
            result = step => Ok(result?),
            kind = poll_fn(|cx| self.poll_timeout(cx, can_move)) => Err(kind.into()),
        }
    }

    /// This is polled only while the engine has nothing for us.
    fn poll_timeout(&mut self, cx: &mut Context, can_move: &impl Fn() -> bool) -> Poll<TimeoutKind> {
        let backend = &self.lease.backend;
        let unanswered =
            if self.tracker.is_ready_to_relay() || self.tracker.events > 0 { None } else { self.attempt };
        let registry = &self.lease.registry;
        let timeouts = &mut self.tracker.timeouts;
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let now = Instant::now();
            // After a late tick the output may be old, because a slow reader has only now taken it from the buffers.
            let is_punctual = now < self.timer.deadline() + LONGEST_TICK;
            self.timer.as_mut().reset(now + timeouts.tick());
            if timeouts.on_tick() && is_punctual {
                backend.note_output();
            }
            if registry.services.is_cutting_off() {
                return Poll::Ready(TimeoutKind::ShuttingDown);
            }
            // A request leaves a paused or silent engine as it does one that has stopped: only if it can go elsewhere.
            let status = backend.status();
            let is_ignored = |attempt| registry.outliers().on_unanswered(registry.services.uptime(), attempt);
            let liveness = if status.is_paused {
                Liveness::Stopped
            } else if unanswered.is_some_and(is_ignored) {
                status.liveness.max(Liveness::Stopped)
            } else {
                status.liveness
            };
            if let Some(kind) = timeouts.expired(liveness, can_move) {
                return Poll::Ready(kind);
            }
        }
    }
}

impl UpstreamResponse {
    pub fn new(
        mut watch: ReplyWatch,
        reply: Response<ReplyBody>,
        target: &AttemptTarget,
        sent_at: Duration,
        reservation: MemoryReservation,
        confirmation: Option<Box<Confirmation>>,
    ) -> Self {
        let (head, body) = reply.into_parts();
        watch.tracker.on_head(head.status, &head.headers);
        Self {
            sent_at,
            watch,
            headers: head.headers,
            body,
            info: target.info.clone(),
            has_mode: target.sampling.has_mode,
            reservation,
            inter_token: InterTokenLatency::default(),
            confirmation,
            blame: None,
            prompt_logprobs: None,
        }
    }

    pub fn tracker(&self) -> &ResponseTracker {
        &self.watch.tracker
    }

    pub fn tracker_mut(&mut self) -> &mut ResponseTracker {
        &mut self.watch.tracker
    }

    pub fn backend(&self) -> &Arc<Backend> {
        &self.watch.lease.backend
    }

    /// Tells the outlier detector what the reply has shown so far.
    pub fn update_blame(&mut self) {
        let ReplyWatch { lease, tracker, arrived, .. } = &self.watch;
        // Clients hang up at an error event, before the stream has ended.
        let has_ended = |_: &mut _| tracker.outcome().is_some() || tracker.observer.error.is_some();
        if let Some(blame) = self.blame.take_if(has_ended) {
            blame.reply_ended(&lease.backend, tracker, arrived.elapsed());
        } else if let Some(blame) = &mut self.blame {
            blame.attempt_continues();
        }
    }

    /// Gives the backend's place to the next request, though the client may still be reading.
    pub fn release_lease(&mut self, end: RequestEnd) {
        self.watch.lease.release(end);
    }

    pub async fn read_until_ready_to_relay(&mut self, can_move: &impl Fn() -> bool) {
        while !self.tracker().is_ready_to_relay() {
            poll_fn(|cx| self.poll_engine(cx, can_move)).await;
        }
    }

    /// Reads on, for a short while, past the events that open a stream.
    pub async fn read_until_output_or_error(&mut self) {
        timeout(MAX_WAIT_FOR_REFUSAL, self.read_past_opening()).await.ok();
    }

    /// As [`Self::read_until_output_or_error`], for as long as the reply's own deadlines allow.
    pub async fn read_past_opening(&mut self) {
        while self.tracker().awaits_output_or_error() {
            poll_fn(|cx| self.poll_engine(cx, &|| false)).await;
        }
    }

    /// Adds them to what is ready for the client, and to the events that follow.
    pub fn add_prompt_logprobs(&mut self, logprobs: PromptLogprobs) {
        self.headers.remove(header::CONTENT_LENGTH);
        self.prompt_logprobs = Some(Box::new(logprobs));
        self.complete_ready(0);
    }

    /// Adds the prompt's logprobs, if there are any, to the pieces that are ready from this one on.
    fn complete_ready(&mut self, first: usize) {
        let Some(logprobs) = &mut self.prompt_logprobs else { return };
        let is_stream = self.watch.tracker.is_stream();
        for bytes in self.watch.tracker.ready.iter_mut().skip(first) {
            *bytes = run_blocking_if_large(logprobs.size, || logprobs.added_to(bytes, is_stream));
        }
    }

    /// As [`ResponseTracker::release_overdue`].
    pub fn release_overdue(&mut self) -> bool {
        let was_ready = self.tracker().ready.len();
        let has_released = self.watch.tracker.release_overdue();
        self.complete_ready(was_ready);
        has_released
    }

    /// Takes one piece of the reply from the engine, or its end.
    pub fn poll_engine(&mut self, cx: &mut Context, can_move: &impl Fn() -> bool) -> Poll<()> {
        let was_ready = self.tracker().ready.len();
        match Pin::new(&mut self.body).poll_frame(cx) {
            Poll::Ready(Some(Ok(frame))) => {
                if let Ok(bytes) = frame.into_data() {
                    self.on_bytes(bytes);
                }
            }
            Poll::Ready(Some(Err(error))) => self.watch.tracker.on_break(root_cause(&error)),
            Poll::Ready(None) => self.on_end(),
            Poll::Pending => {
                let kind = ready!(self.watch.poll_timeout(cx, can_move));
                self.watch.tracker.on_timeout(kind);
            }
        }
        // With a length, the client has the end with the last byte, and nothing polls us again.
        if self.tracker().end().is_none() && self.body.is_end_stream() {
            self.on_end();
        }
        self.complete_ready(was_ready);
        Poll::Ready(())
    }

    fn on_bytes(&mut self, bytes: Bytes) {
        let now = self.watch.arrived.elapsed();
        let tracker = &mut self.watch.tracker;
        if tracker.is_stream() {
            // Only a line's end can complete an event, and so have it parsed.
            let held = tracker.unparsed_bytes();
            let in_hand = if held + bytes.len() >= SMALL_REPLY { held + bytes.len() } else { 0 };
            // Events that are still ready were charged before, so their memory is not given back yet.
            let is_charged = if tracker.ready.is_empty() {
                self.reservation.resize(in_hand)
            } else {
                self.reservation.charge(bytes.len())
            };
            if !is_charged && in_hand > 0 {
                self.reservation.give_up();
            }
            let to_parse = if held > 0 && bytes.contains(&b'\n') { held } else { 0 };
            let progress = run_blocking_if_large(to_parse, || tracker.on_bytes(now, bytes));
            return self.on_progress(now, progress);
        }
        // A reply that passes unread holds nothing more once its first bytes have been passed on.
        if tracker.ready.is_empty() {
            self.reservation.resize(0);
        }
        tracker.on_bytes(now, bytes);
        let held = tracker.unparsed_bytes();
        if held >= SMALL_REPLY && !self.reservation.resize(held) {
            tracker.stop_holding();
        }
    }

    fn on_end(&mut self) {
        let now = self.watch.arrived.elapsed();
        let tracker = &mut self.watch.tracker;
        let held = tracker.unparsed_bytes();
        let is_charged = !tracker.is_stream() && held >= NEGLIGIBLE;
        if is_charged {
            // Joining the reply's pieces takes a second copy for a moment.
            self.reservation.resize_anyway(if held >= SMALL_REPLY { 2 * held } else { held });
        }
        let progress = run_blocking_if_large(held, || tracker.on_end(now));
        if is_charged {
            self.reservation.resize_anyway(held);
        }
        self.on_progress(now, progress);
    }

    fn on_progress(&mut self, now: Duration, progress: Progress) {
        if progress.prefill_ended {
            self.watch.lease.prefill_ended();
        }
        if progress.outputs > 0 {
            self.inter_token.observe(now, progress.outputs);
        }
        if progress.model_answered {
            self.backend().note_output();
        }
        if is_refused_in_pause(self.tracker())
            && PauseSign::of(self.info.running.family).is_some()
            && !self.backend().status().is_paused
        {
            self.watch.lease.registry.report_pause(self.backend(), PauseState::Paused, false);
        }
    }
}
