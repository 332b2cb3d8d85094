use super::*;
use crate::core::config::tests::parse;
use crate::core::measure::weights::tests::{moved, noisily_moved};
use crate::core::record::FindingCode::{self, Drift, NotObservable, WeightsDiffer};

const NOW: Duration = Duration::ZERO;

fn pool(lines: &str) -> Pool {
    parse(&format!("[pools.p]\nbackends = ['a:1']\n{lines}")).unwrap().pools.remove("p").unwrap()
}

fn expecting(step: u32) -> Pool {
    Pool { expected_weights: Some(moved(step).into()), exclude_drifted: true, ..pool("") }
}

fn sample(step: u32) -> WeightsSample {
    WeightsSample { fingerprint: moved(step).into(), family: EngineFamily::Vllm, served_model: "m".into() }
}

fn after(pool: &Pool, steps: &[u32]) -> WeightsState {
    let mut state = WeightsState::default();
    for &step in steps {
        state.add(NOW, sample(step), pool, &[]).unwrap();
    }
    state
}

fn codes(
    state: &WeightsState,
    now: Duration,
    name: &str,
    pool: &Pool,
    peers: &PoolWeights,
) -> Vec<FindingCode> {
    let mut updates = Vec::new();
    state.add_findings(now, name, pool, peers, &mut updates);
    updates.into_iter().filter_map(|(code, message)| message.map(|_| code)).collect()
}

fn alone(state: &WeightsState, pool: &Pool) -> Vec<FindingCode> {
    codes(state, NOW, "a", pool, &PoolWeights::default())
}

#[test]
fn weights_keep_their_id_within_the_noise_and_small_changes_add_up() {
    let pool = pool("");
    assert_eq!(after(&pool, &[0, 4, 8]).id(), Some(moved(0).id()));
    assert_eq!(alone(&after(&pool, &[0, 4, 8]), &pool), []);
    assert_eq!(alone(&after(&pool, &[0, 4, 8, 12, 16]), &pool), [WeightsDiffer]);
    let mut peer = WeightsState::default();
    peer.add(NOW, sample(3), &pool, &[moved(60).into(), moved(0).into()]).unwrap();
    assert_eq!(peer.id(), Some(moved(0).id()));
    peer.forget();
    assert_eq!(peer.id(), None);
}

#[test]
fn a_change_stands_until_it_is_undone_accepted_or_a_day_old() {
    let pool = pool("");
    let mut changed = after(&pool, &[0, 50, 50]);
    assert_eq!(alone(&changed, &pool), [WeightsDiffer]);
    assert_eq!(codes(&changed, CHANGE_STANDS, "a", &pool, &PoolWeights::default()), []);
    let undone = after(&pool, &[0, 50, 90, 2]);
    assert_eq!((alone(&undone, &pool), undone.id()), (vec![], Some(moved(0).id())));
    changed.accept_changes();
    changed.add(NOW, sample(50), &pool, &[]).unwrap();
    assert_eq!(alone(&changed, &pool), []);
}

#[test]
fn weights_that_change_on_purpose_get_a_new_id_and_no_finding() {
    let pool = pool("weights_change = true");
    let (trained, behind) = (after(&pool, &[0, 50]), after(&pool, &[0]));
    let peers = [("a", &trained), ("b", &behind)].into_iter().collect();
    assert_eq!((codes(&trained, NOW, "a", &pool, &peers), trained.id()), (vec![], Some(moved(50).id())));
}

#[test]
fn the_odd_one_out_is_named_and_without_a_majority_all_are() {
    let pool = pool("");
    let named = |states: &[WeightsState]| {
        let members = || ["a", "b", "c"].into_iter().zip(states);
        let peers = members().collect();
        let differing = members().filter(|(name, state)| !codes(state, NOW, name, &pool, &peers).is_empty());
        String::from_iter(differing.map(|(name, _)| name))
    };
    let [same, near, other] = [0, 3, 50].map(|step| after(&pool, &[step]));
    assert_eq!(named(&[same.clone(), other.clone(), near]), "b");
    assert_eq!(named(&[same.clone(), other.clone()]), "ab");
    let (mut restarted, mut other_model) = (other, WeightsState::default());
    restarted.forget();
    other_model.add(NOW, WeightsSample { served_model: "n".into(), ..sample(50) }, &pool, &[]).unwrap();
    assert_eq!(named(&[same, restarted, other_model]), "");
}

#[test]
fn under_expect_only_a_match_ends_an_exclusion_and_what_cannot_be_seen_is_no_match() {
    let pool = expecting(0);
    let mut state = WeightsState::default();
    state.set_failing("it fails".into());
    assert_eq!((state.awaits_comparison(&pool), alone(&state, &pool)), (true, vec![NotObservable]));
    state.set_unobservable("it has no logprobs".into());
    assert_eq!((state.awaits_comparison(&pool), alone(&state, &pool)), (false, vec![NotObservable]));
    state.add(NOW, sample(50), &pool, &[]).unwrap();
    assert_eq!(alone(&state, &pool), [WeightsDiffer, Drift]);
    state.accept_changes();
    state.forget();
    state.set_unobservable("it has no logprobs".into());
    assert!(state.is_excluded_from(&pool) && !state.is_excluded_from(&expecting(50)));
    state.add(NOW, sample(3), &pool, &[]).unwrap();
    assert_eq!((alone(&state, &pool), state.id()), (vec![], Some(moved(0).id())));
}

#[test]
fn a_noisy_fingerprint_can_show_a_difference_and_never_a_match() {
    let pool = expecting(0);
    let noisy = |step| WeightsSample { fingerprint: noisily_moved(step, 0.3).into(), ..sample(0) };
    let mut state = after(&pool, &[40]);
    assert!(state.add(NOW, noisy(0), &pool, &[]).is_err() && state.is_excluded_from(&pool));
    state = after(&pool, &[0]);
    state.add(NOW, noisy(300), &pool, &[]).unwrap();
    let id = state.id();
    state.add(NOW, noisy(290), &pool, &[]).unwrap();
    assert_eq!((alone(&state, &pool), state.id()), (vec![WeightsDiffer, Drift], id));
    state.add(NOW, sample(290), &pool, &[]).unwrap();
    assert_ne!(state.id(), id);
}
