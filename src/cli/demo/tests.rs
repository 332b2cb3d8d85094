//! Each scene fails once the configuration no longer does what the scene claims.

use super::scenes::Scene;
use super::stack::DemoStack;
use super::{ANY_PORT, CONFIG};

/// Plays `scene` with `from` replaced by `to` in the configuration, and returns its error. Each call has a
/// runtime of its own, so that the gateway's tasks end with it.
#[tokio::main]
async fn failure(scene: Scene, from: &str, to: &str) -> String {
    assert!(CONFIG.contains(from), "{from}");
    let dir = tempfile::tempdir().unwrap();
    let mut stack =
        DemoStack::start(&CONFIG.replace(from, to), dir.path().into(), [Some(ANY_PORT); 2], false)
            .await
            .unwrap();
    let result = scene.play(&mut stack).await;
    stack.shut_down().await.unwrap();
    result.unwrap_err().to_string()
}

#[test]
fn a_scene_that_does_not_come_out_as_told_fails() {
    let round_robin = "[routing]\npolicy = 'round_robin'\n[pools.vllm]";
    for (scene, from, to, why) in [
        (Scene::Misplaced, "force = { top_k = 20 }", "force = { temperature = 0.5 }", "0.1 ran as 0.5"),
        (Scene::Modes, "preset = \"qwen3\"", "", "both modes ran with temperature 0.6"),
        (Scene::Experiment, "body:user", "header:x-user-id", "no request was enrolled"),
        (Scene::Experiment, "temperature = 1.0", "top_p = 0.5", "cooler=control at a temperature of its own"),
        (Scene::Cache, "[pools.vllm]", round_robin, "and round robin's"),
        (Scene::Drift, "exclude_drifted = true", "[routing]\npolicy = 'round_robin'", "still ran 4 requests"),
        (Scene::Sampler, "temperature = 0.7", "temperature = 0", "reports the temperature 0 that it runs"),
    ] {
        let error = failure(scene, from, to);
        assert!(error.contains(why), "{error}");
    }
}
