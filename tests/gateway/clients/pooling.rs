//! Scoring and classifying, which are chosen by their model like embeddings.

use super::*;

#[test]
fn score_and_classify_go_to_their_model_within_a_keys_limits() {
    let (text, judge) = (serving(&["mock"]), serving(&["org/judge"]));
    let models = "[models.mock]\npool = 'text'\n[models.judge]\npool = 'judge'\nserved_as = 'org/judge'\n";
    let config = pool("text", &text) + &pool("judge", &judge) + models + &keys(&["judge"]);
    let gateway = Gateway::with(&config);
    let post = |path, key, body: Value| gateway.send("POST", path, &[key], &body.to_string());
    let paths = [
        ("/score", "score"),
        ("/v1/score", "score"),
        ("/classify", "classify"),
        ("/v1/classify", "classify"),
    ];
    for (path, surface) in paths {
        let record =
            gateway.record(&post(path, KEY_A, json!({"model": "judge", "query": "a", "input": "a"})));
        assert_eq!(
            [&record["surface"], &record["served_model"], &record["outcome"]],
            [surface, "org/judge", "ok"]
        );
        assert!(record["usage"]["prompt_tokens"] == 3 && record["prompt_digest"].is_string(), "{record}");
        let received = judge.received().pop().unwrap();
        assert_eq!((received.path(), &received.json()["model"]), (path, &json!("org/judge")));

        let other = json!({"model": "judge", "query": "b"});
        assert_eq!(
            [post(path, KEY_A, json!({"model": "mock"})).status, post(path, KEY_B, other).status],
            [403, 200]
        );
    }

    reload(&gateway, &format!("pass_paths = {:?}\n{config}", paths.map(|(path, _)| path)));
    for (path, _) in paths {
        let record = gateway.record(&post(path, KEY_A, json!({"model": "judge"})));
        assert_eq!((&record["status"], &record["governed"]), (&json!(200), &json!(false)));
    }
    assert_eq!(text.received().len(), 0);
}
