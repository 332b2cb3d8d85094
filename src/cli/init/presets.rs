//! Chooses a preset by a checkpoint's name. A base model, a distillation or a fine-tune gets none.

use std::sync::LazyLock;

use regex::RegexSet;

/// Each preset, and a pattern that matches its checkpoints' whole names in lower case.
const CHECKPOINTS: [(&str, &str); 18] = [
    ("qwen3", r"qwen3-(0\.6b|1\.7b|4b|8b|14b|32b|30b-a3b|235b-a22b)"),
    ("qwen3-thinking-2507", r"qwen3-(4b|30b-a3b|235b-a22b)-thinking-2507"),
    ("qwen3-instruct-2507", r"qwen3-(4b|30b-a3b|235b-a22b)-instruct-2507"),
    ("qwen3.8", r"qwen3\.8-27b"),
    ("deepseek-r1", r"deepseek-r1(-0528)?"),
    ("deepseek-v3.2", r"deepseek-v3\.2"),
    ("deepseek-v4", r"deepseek-v4(-flash|-pro)?"),
    ("deepseek-v4.1-flash", r"deepseek-v4\.1-flash"),
    ("kimi-k2-instruct", r"kimi-k2-instruct(-0905)?"),
    ("kimi-k2.5", r"kimi-k2\.[56]"),
    ("kimi-k2.7-code", r"kimi-k2\.7-code"),
    ("kimi-k3", r"kimi-k3(\.1-pro)?"),
    ("gpt-oss", r"gpt-oss-(20|120)b"),
    ("minimax-m2", r"minimax-m2(\.[1-7])?"),
    ("minimax-m3.1-flash", r"minimax-m3\.1-flash"),
    ("glm", r"glm-(4\.[5-7]|5|5\.[12])(-air)?"),
    ("gemma-4", r"gemma-4-e?[0-9]+b(-a[0-9]+b)?-it"),
    ("mistral-small-4", r"mistral-small-4(-[0-9]+b-[0-9]{4})?"),
];
const QUANTIZATION_SUFFIX: &str = r"(-(fp8|nvfp4|bf16|awq|gptq(-int[48])?|gguf))?";

/// Returns the preset for `checkpoint`, which is a repository's name or a folder's path.
pub fn for_checkpoint(checkpoint: &str) -> Option<&'static str> {
    static NAMES: LazyLock<RegexSet> = LazyLock::new(|| {
        RegexSet::new(CHECKPOINTS.map(|(_, names)| format!("(^|/){names}{QUANTIZATION_SUFFIX}/?$")))
            .expect("a test compiles them")
    });
    NAMES.matches(&checkpoint.to_ascii_lowercase()).iter().next().map(|index| CHECKPOINTS[index].0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::config::Preset;

    #[test]
    fn every_vendors_preset_has_its_checkpoints() {
        let mut named = CHECKPOINTS.map(|(preset, _)| preset);
        named.sort_unstable();
        assert_eq!(Vec::from_iter(Preset::all().keys().filter(|name| *name != "neutral")), named);
    }

    #[test]
    fn only_a_checkpoints_own_name_fits() {
        for (name, preset) in [
            ("Qwen/Qwen3-32B", Some("qwen3")),
            ("/models/Qwen3-30B-A3B-FP8/", Some("qwen3")),
            ("Qwen/Qwen3-30B-A3B-Instruct-2507", Some("qwen3-instruct-2507")),
            ("openai/gpt-oss-120b", Some("gpt-oss")),
            ("Qwen/Qwen3-8B-Base", None),
            ("Qwen/Qwen3-Embedding-8B", None),
            ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", None),
            ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", None),
            ("qwen3", None),
        ] {
            assert_eq!(for_checkpoint(name), preset, "{name}");
        }
    }
}
