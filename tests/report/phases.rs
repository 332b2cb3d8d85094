//! What one phase's past, and the number of its comparisons, do to its report.

use std::thread;

use super::*;

/// The same units in an earlier phase, in which `before` gives each its arm, or keeps it out.
fn with_past(units: u64, mut before: impl FnMut(u64) -> Option<&'static str>) -> Vec<Value> {
    let earlier = |mut line: Value| {
        line["time"] = json!("2026-12-24T08:00:00.000Z");
        serde_json::from_str::<Value>(&line.to_string().replace("51ac", "40ab")).unwrap()
    };
    let mut old = design([1, 1]);
    old["arms"]["hot"] = json!({"weight": 1, "force": {"temperature": 1.9}});
    let requests = (0..units).filter_map(|unit| Some(request(units + unit, before(unit)?, unit)));
    [old].into_iter().chain(requests).map(earlier).chain(experiment(units, |_, _| {})).collect()
}

fn codes(notes: &Value) -> Vec<&str> {
    notes.as_array().unwrap().iter().map(|note| note["code"].as_str().unwrap()).collect()
}

/// With `--nocapture` it prints its figure.
#[test]
fn a_harmless_change_of_phase_is_seldom_called_carry_over() {
    let is_called_so = |&seed: &u64| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let past = |_| [Some("warm"), Some("cool"), Some("hot"), None][rng.usize(..4)];
        let report = Logs::of(&with_past(40 + seed % 5 * 60, past)).run(&["--json"]).json();
        assert!(report["validity"]["carry_over"]["units"].as_u64() > Some(15));
        codes(&report["validity"]["problems"]).contains(&"carry_over")
    };
    let halves = thread::scope(|scope| {
        [0..125, 125..250]
            .map(|seeds| scope.spawn(|| seeds.filter(is_called_so).count()))
            .map(|it| it.join().unwrap())
    });
    println!("called carry-over in {} of 250 runs", halves[0] + halves[1]);
    assert!(halves[0] + halves[1] <= 2);
}

#[test]
fn one_arm_that_inherits_anothers_users_is_invalid_and_the_earlier_phase_is_not() {
    let logs = Logs::of(&with_past(300, |unit| {
        Some(["warm", "hot", "warm", "hot", "cool", "cool"][unit as usize % 6])
    }));
    let output = logs.run(&["--json"]);
    assert_eq!((output.status, codes(&output.json()["validity"]["problems"])), (1, vec!["carry_over"]));
    let earlier = logs.run(&["--json", "--phase", "40ab"]).json();
    assert!(codes(&earlier["notes"]).contains(&"phase_ended") && earlier["phase"]["ended"] == true);
    assert!(!codes(&earlier["validity"]["problems"]).contains(&"carry_over"));
}

#[test]
fn a_phase_in_which_every_user_keeps_the_same_treatment_carries_nothing_over() {
    assert_eq!(Logs::of(&with_past(300, |unit| Some(arm_of(unit)))).run(&[]).status, 0);
}

fn with_thumbs(primary: Option<&str>) -> Vec<Value> {
    let mut lines = experiment(400, |_, _| {});
    lines[0]["primary"] = json!(primary);
    lines.extend((0..400).map(|number| feedback(number, "thumbs_up", (number % 10 < 6).into())));
    lines
}

#[test]
fn intervals_widen_with_the_number_of_metrics_but_not_the_primary_ones() {
    let width = |primary, more_metrics: u64| {
        let mut lines = with_thumbs(primary);
        lines.extend((0..more_metrics * 20).map(|n| feedback(n % 20, &format!("other_{}", n / 20), 1.0)));
        let arms = Logs::of(&lines).run(&["--json"]).metric("thumbs_up");
        let interval = &arms[1]["difference"]["interval"];
        interval["high"].as_f64().unwrap() - interval["low"].as_f64().unwrap()
    };
    assert!(width(Some("thumbs_up"), 0) < width(None, 0) && width(None, 0) < width(None, 10));
    assert_eq!(width(Some("thumbs_up"), 0), width(Some("thumbs_up"), 10));
}

#[test]
fn the_headline_of_a_valid_experiment_names_harm_and_never_says_safe() {
    let headline = |lines: &[Value]| Logs::of(lines).run(&[]).stdout;
    assert!(
        headline(&experiment(100, |_, _| {})).contains("This does not say that any arm is safe to ship.")
    );
    let failing = headline(&experiment(400, |number, record| {
        if number % 6 == 3 {
            record["outcome"] = json!("engine_error");
        }
    }));
    assert!(failing.contains("HARM SHOWN") && !failing.contains("VALID COMPARISON"), "{failing}");
}

#[test]
fn a_plan_from_a_log_equals_one_from_the_same_figures_stated() {
    let from_log =
        Logs::of(&with_thumbs(Some("thumbs_up"))).run(&["--plan", "--effect", "0.05", "--json"]).json();
    let plan = |flags: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tokenweir"));
        command.args(["report", "--plan", "--json"]).args(flags.split(' ')).output().unwrap()
    };
    let stated = plan("--effect 0.05 --mean 0.6 --coverage 0.1 --units-per-day 1000").stdout;
    let stated = &serde_json::from_slice::<Value>(&stated).unwrap()["as_primary"];
    let [logged, scored] =
        [&from_log["as_primary"], stated].map(|size| size["scored_units"].as_f64().unwrap());
    assert!((logged / scored - 1.0).abs() < 0.02, "{logged} {scored}");
    assert!((stated["days"].as_f64().unwrap() - scored / 100.0).abs() < 0.01);
    for (flags, cause) in
        [("--effect 5 --mean 0.6", "five points are 0.05"), ("--effect 5% --mean 0.6", "points")]
    {
        let output = plan(flags);
        assert!(output.status.code() == Some(2) && String::from_utf8(output.stderr).unwrap().contains(cause));
    }
}
