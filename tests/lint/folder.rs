//! A folder of files to lint.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

pub const OLD: &str = "vllm:gpu_cache_usage_perc";
pub const NEW: &str = "vllm:kv_cache_usage_perc";

pub struct Folder(pub TempDir);

impl Folder {
    pub fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(TempDir::new().unwrap());
        for (name, text) in files {
            folder.write(name, text.as_bytes());
        }
        folder
    }

    /// Returns a folder that holds `a.json`, a dashboard with these queries.
    pub fn with_queries(queries: &[&str]) -> Self {
        Self::with(&[("a.json", &dashboard(queries))])
    }

    pub fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    pub fn lint(&self, args: &str) -> (i32, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tokenweir"));
        let output = command.arg("lint").args(args.split_whitespace()).current_dir(&self.0).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    pub fn report(&self, flags: &str) -> Value {
        let (status, output) = self.lint(&format!(". --json {flags}"));
        let report: Value = serde_json::from_str(&output).expect(&output);
        let failed = report["findings"].as_array().unwrap().iter().any(|finding| finding["level"] == "error");
        assert_eq!(status, i32::from(failed), "{output}");
        report
    }

    /// Returns a row for each finding, with the values of `fields` separated by spaces.
    pub fn findings(&self, flags: &str, fields: &str) -> Vec<String> {
        let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
        let row = |finding: &Value| {
            fields.split(' ').map(|field| text(&finding[field])).collect::<Vec<_>>().join(" ")
        };
        self.report(flags)["findings"].as_array().unwrap().iter().map(row).collect()
    }

    pub fn verdicts(&self, flags: &str) -> String {
        self.findings(flags, "level verdict").join(", ")
    }
}

pub fn dashboard(queries: &[&str]) -> String {
    let panels: Vec<_> =
        queries.iter().map(|query| json!({"title": "Café", "targets": [{"expr": query}]})).collect();
    serde_json::to_string_pretty(&json!({ "panels": panels })).unwrap()
}
