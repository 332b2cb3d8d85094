//! Each scene fails once the configuration no longer does what it tells of.

use super::scenes::Scene;
use super::stage::Stage;
use super::{ANY_PORT, CONFIG};

/// On a runtime of its own, which takes the gateway's tasks with it.
#[tokio::main]
async fn failure(scene: Scene, from: &str, to: &str) -> String {
    assert!(CONFIG.contains(from), "{from}");
    let dir = tempfile::tempdir().unwrap();
    let mut stage =
        Stage::open(&CONFIG.replace(from, to), dir.path().into(), [Some(ANY_PORT); 2], 0).await.unwrap();
    let played = scene.play(&mut stage).await;
    stage.close().await.unwrap();
    played.unwrap_err().to_string()
}

#[test]
fn a_scene_that_does_not_come_out_as_told_fails() {
    let in_turn = "[routing]\npolicy = 'round_robin'\n[pools.vllm]";
    for (scene, from, to, why) in [
        (Scene::Misplaced, "force = { top_k = 20 }", "force = { temperature = 0.5 }", "0.1 ran as 0.5"),
        (Scene::Modes, "preset = \"qwen3\"", "", "both modes ran with temperature 0.6"),
        (Scene::Experiment, "body:user", "header:x-user-id", "no request was enrolled"),
        (Scene::Experiment, "temperature = 1.0", "top_p = 0.5", "cooler=control at a temperature of its own"),
        (Scene::Cache, "[pools.vllm]", in_turn, "and round robin's"),
        (Scene::Drift, "exclude_drifted = true", "[routing]\npolicy = 'round_robin'", "still ran 4 requests"),
    ] {
        let said = failure(scene, from, to);
        assert!(said.contains(why), "{said}");
    }
}
