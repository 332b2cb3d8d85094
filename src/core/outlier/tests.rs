use super::*;

const SECOND: Duration = Duration::from_secs(1);
const PROMPT: Duration = Duration::from_millis(100);

/// A detector with four backends, of which the first is the one that fails.
struct Bench {
    detector: OutlierDetector,
    ids: [BackendId; 4],
    now: Duration,
    request: RequestClass,
}

impl Bench {
    fn new() -> Self {
        let ids = ["a", "b", "c", "d"].map(BackendId::of);
        let mut detector = OutlierDetector::default();
        ids.iter().for_each(|&id| detector.reset(Duration::ZERO, id, "p".into()));
        let scope = Scope { model: "m".into(), path: "/v1/completions", streams: false };
        Self { detector, ids, now: SECOND, request: RequestClass { scope, prefix: 0 } }
    }

    /// Returns a bench whose first backend has just been set aside.
    fn with_ejection() -> Self {
        let mut bench = Self::new();
        (0..3).for_each(|_| bench.fail_and_be_served_elsewhere(false));
        bench.wait(SECOND);
        bench
    }

    fn attempt(&self, backend: usize, is_trial: bool) -> Attempt {
        Attempt { backend: self.ids[backend], began: self.now, is_trial }
    }

    fn fail(&mut self, backend: usize, is_trial: bool) -> bool {
        let failure =
            AttemptFailure { kind: FailureKind::ServerError, was_relayed: false, had_alternative: true };
        self.detector.on_failure(self.now, &self.request, self.attempt(backend, is_trial), failure)
    }

    fn serve(&mut self, backend: usize, is_trial: bool) {
        self.detector.on_success(self.now, &self.request.scope, self.attempt(backend, is_trial), PROMPT);
    }

    fn fail_and_be_served_elsewhere(&mut self, is_trial: bool) {
        self.fail(0, is_trial);
        self.serve(1, false);
        self.detector.on_served_elsewhere(&self.request.scope, self.attempt(0, is_trial));
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.ids.iter().for_each(|&id| self.detector.review(self.now, id));
    }

    /// Offers a request with a new prefix every second, and returns how many seconds pass until one is a trial.
    fn seconds_to_trial(&mut self) -> u32 {
        let mut seconds = 0;
        loop {
            self.request.prefix += 1;
            if self.detector.claim_trial(self.now, self.ids[0], &self.request) {
                return seconds;
            }
            self.wait(SECOND);
            seconds += 1;
        }
    }

    fn avoided(&self) -> usize {
        self.detector.avoided(&self.request.scope, &self.ids).len()
    }

    fn finding(&self) -> Option<String> {
        self.detector.finding(self.ids[0])
    }
}

#[test]
fn a_second_failure_is_worth_a_retry_and_steers_requests_away_at_once() {
    let mut bench = Bench::new();
    assert_eq!((bench.fail(0, false), bench.avoided()), (false, 0));
    assert_eq!((bench.fail(0, false), bench.avoided()), (true, 1));
}

#[test]
fn failures_that_may_be_the_requests_own_set_nobody_aside_and_are_forgotten() {
    let mut bench = Bench::new();
    for _ in 0..100 {
        bench.fail(0, false);
        bench.serve(1, false);
        bench.wait(PROMPT);
    }
    assert_eq!(bench.finding(), None);
    bench.wait(30 * SECOND);
    assert!(bench.detector.is_calm());
}

#[test]
fn a_request_that_fails_elsewhere_too_clears_the_backend_and_excuses_its_prefix() {
    let mut bench = Bench::new();
    bench.fail(0, false);
    bench.fail(0, false);
    let attempt = bench.attempt(0, false);
    bench.detector.on_failed_elsewhere(bench.now, &bench.request, attempt, FailureKind::ServerError);
    assert_eq!((bench.fail(0, false), bench.fail(0, false), bench.avoided()), (false, false, 0));
    bench.request.prefix += 1;
    assert!(bench.fail(0, false));
}

#[test]
fn the_finding_has_the_kind_the_counts_and_the_scope() {
    let message = Bench::with_ejection().finding().unwrap();
    for part in ["3 of 3 requests", "server error", "peers failed 0 of 3", "for m on /v1/completions"] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn a_backend_whose_peers_fail_nearly_as_often_is_not_set_aside() {
    let mut bench = Bench::new();
    for _ in 0..5 {
        bench.fail_and_be_served_elsewhere(false);
        bench.fail(2, false);
    }
    bench.wait(SECOND);
    assert_eq!(bench.finding(), None);
}

#[test]
fn two_backends_that_fail_in_mid_stream_do_not_excuse_each_other() {
    let mut bench = Bench::new();
    let failure = AttemptFailure { kind: FailureKind::Broken, was_relayed: true, had_alternative: true };
    for number in 0..40 {
        let attempt = bench.attempt(number % 2, number >= 36);
        bench.detector.on_failure(bench.now, &bench.request, attempt, failure);
        bench.serve(2 + number % 2, false);
    }
    bench.wait(SECOND);
    assert_eq!(bench.ids.map(|id| bench.detector.finding(id).is_some()), [true, true, false, false]);
}

#[test]
fn suspicion_of_most_backends_steers_nothing() {
    let mut bench = Bench::new();
    let avoided = [0, 1, 2].map(|backend| {
        bench.fail(backend, false);
        bench.fail(backend, false);
        bench.avoided()
    });
    assert_eq!(avoided, [1, 2, 0]);
}

#[test]
fn pauses_double_up_to_a_cap_and_five_trials_in_a_row_end_them() {
    let mut bench = Bench::with_ejection();
    let pauses = [(); 5].map(|()| {
        let seconds = bench.seconds_to_trial();
        bench.fail_and_be_served_elsewhere(true);
        seconds
    });
    assert_eq!(pauses, [5, 10, 20, 20, 20]);
    for expected_pause in [20, 0, 0, 0, 0] {
        assert!(bench.finding().is_some());
        assert_eq!(bench.seconds_to_trial(), expected_pause);
        bench.serve(0, true);
    }
    assert_eq!((bench.finding(), bench.avoided()), (None, 0));

    (0..3).for_each(|_| bench.fail_and_be_served_elsewhere(false));
    bench.wait(SECOND);
    assert_eq!(bench.seconds_to_trial(), 20, "a relapse starts with the pause that was reached");
}

#[test]
fn a_trial_whose_client_hangs_up_is_followed_by_another() {
    let mut bench = Bench::with_ejection();
    assert_eq!([bench.seconds_to_trial(), bench.seconds_to_trial()], [5, 10]);
}

#[test]
fn an_ejection_that_no_request_tries_is_forgotten() {
    let mut bench = Bench::with_ejection();
    bench.wait(290 * SECOND);
    assert!(bench.finding().is_some());
    bench.wait(10 * SECOND);
    assert!(bench.detector.is_calm());
}

#[test]
fn attempts_from_before_a_reset_do_not_count() {
    let mut bench = Bench::with_ejection();
    let old = Attempt { began: SECOND, ..bench.attempt(0, false) };
    bench.detector.reset(bench.now, bench.ids[0], "p".into());
    let failure = AttemptFailure { kind: FailureKind::Broken, was_relayed: true, had_alternative: true };
    bench.detector.on_failure(bench.now, &bench.request, old, failure);
    assert!(bench.detector.is_calm());
}

#[test]
fn silence_moves_only_a_trial_and_any_sign_of_work_ends_the_suspicion() {
    let mut bench = Bench::new();
    let (silent, long) = (bench.ids[0], bench.attempt(0, false));
    bench.wait(5 * SECOND);
    bench.detector.on_unanswered(bench.now, long);
    assert_eq!(bench.detector.overdue(bench.now, silent, SECOND), None, "no peer has answered either");
    bench.serve(1, false);
    bench.wait(3 * SECOND);
    assert_eq!(bench.detector.overdue(bench.now, silent, SECOND), None, "no request waits for an answer");
    bench.detector.on_unanswered(bench.now, long);
    assert_eq!(bench.detector.overdue(bench.now, silent, SECOND), Some(SECOND));
    bench.detector.on_silence(bench.now, silent, SECOND);
    let trial = bench.attempt(0, true);
    bench.wait(SECOND);
    assert_eq!([long, trial].map(|attempt| bench.detector.on_unanswered(bench.now, attempt)), [false, true]);
    bench.detector.on_sign_of_work(bench.now, silent);
    assert_eq!((bench.avoided(), bench.detector.on_unanswered(bench.now, trial)), (0, false));
}

#[test]
fn a_backends_scopes_are_bounded() {
    let mut bench = Bench::new();
    for number in 0..1000 {
        bench.request.scope.model = number.to_string().into();
        bench.serve(0, false);
    }
    assert_eq!(bench.detector.backends[&bench.ids[0]].scopes.len(), MAX_SCOPES.get());
}

#[test]
fn one_failure_makes_no_suspect_though_another_backend_serves_the_request() {
    let mut bench = Bench::new();
    bench.fail_and_be_served_elsewhere(false);
    assert_eq!(bench.avoided(), 0);
    bench.fail(0, false);
    assert_eq!(bench.avoided(), 1);
}

#[test]
fn a_short_suspicion_is_a_recovery_even_while_another_scope_stays_avoided() {
    let mut bench = Bench::with_ejection();
    assert!(!bench.detector.take_recovery(bench.ids[0]));
    bench.request.scope.streams = true;
    (0..4).for_each(|_| bench.serve(0, false));
    bench.fail(0, false);
    bench.fail(0, false);
    assert_eq!(bench.avoided(), 1);
    (0..4).for_each(|_| bench.serve(0, false));
    assert_eq!((bench.avoided(), bench.finding().is_some()), (0, true));
    assert_eq!([(); 2].map(|()| bench.detector.take_recovery(bench.ids[0])), [true, false]);
    bench.detector.reset(bench.now, bench.ids[0], "p".into());
    assert!(bench.detector.take_recovery(bench.ids[0]));
}

#[test]
fn failures_that_had_no_other_backend_cost_no_other_scope() {
    let mut bench = Bench::new();
    let failure = AttemptFailure { kind: FailureKind::Rejected, was_relayed: false, had_alternative: false };
    for streams in [true, false, true, false] {
        let scope = Scope { model: "adapter".into(), streams, ..bench.request.scope };
        let request = RequestClass { scope, prefix: 1 };
        bench.detector.on_failure(bench.now, &request, bench.attempt(0, false), failure);
    }
    assert_eq!(bench.avoided(), 0);
}

#[test]
fn an_avoided_scope_does_not_keep_the_whole_backend_suspect() {
    let mut bench = Bench::new();
    let fail_adapter = |bench: &mut Bench, streams| {
        let scope = Scope { model: "adapter".into(), streams, ..bench.request.scope };
        let own = std::mem::replace(&mut bench.request.scope, scope);
        bench.fail(0, false);
        bench.request.scope = own;
    };
    [true, false, true, false].into_iter().for_each(|streams| fail_adapter(&mut bench, streams));
    assert_eq!(bench.avoided(), 1);
    for _ in 0..4 {
        fail_adapter(&mut bench, true);
        bench.serve(0, true);
    }
    assert_eq!(bench.avoided(), 0);
}
