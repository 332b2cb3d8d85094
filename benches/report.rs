//! The CPU time and peak memory of `tokenweir report`: `cargo bench --profile dist --bench report`.
//!
//! It needs `jq` and `zstd`, and about 2 GB under `TMPDIR`. `TOKENWEIR` names another binary to measure.

#[path = "../tests/report/records.rs"]
mod records;

use std::error::Error;
use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use wait4::Wait4;
use xxhash_rust::xxh3::xxh3_128;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Less work than the report does: one sum by arm.
const JQ: &str = r#"zstd -dc "$0" | jq -n 'reduce (inputs | select(.type == "request")) as $r
    ({}; .[$r.experiments.cooler.arm] += $r.duration_ms)'"#;

struct Case {
    requests: u64,
    units: u64,
    /// Each request has a seed of its own, so that no two `params` are alike.
    seeded: bool,
    with_jq: bool,
}

fn main() -> Result<()> {
    let binary = std::env::var("TOKENWEIR").unwrap_or(env!("CARGO_BIN_EXE_tokenweir").into());
    let million = Case { requests: 1_000_000, units: 10_000, seeded: false, with_jq: false };
    let cases = [
        Case { requests: 200_000, with_jq: true, ..million },
        Case { ..million },
        Case { requests: 10_000_000, ..million },
        Case { units: 1_000_000, ..million },
        Case { seeded: true, ..million },
    ];
    println!("program    requests    units  params  bytes each  CPU s  requests/CPU s  peak MiB");
    for case in cases {
        let dir = tempfile::tempdir()?;
        let file = dir.path().join("log.jsonl.zst");
        let size = case.write(&file)? / case.requests;
        let show = |program: &str, cpu: Duration, peak: u64| {
            let (Case { requests, units, .. }, cpu) = (&case, cpu.as_secs_f64());
            let (params, rate) = (if case.seeded { "unique" } else { "few" }, *requests as f64 / cpu);
            let peak = peak as f64 / f64::from(1 << 20);
            println!(
                "{program:9} {requests:9} {units:8} {params:>7} {size:11} {cpu:6.2} {rate:15.0} {peak:9.1}"
            );
        };
        let (output, cpu, peak) =
            measure(Command::new(&binary).args(["report", "cooler", "--json", "--dir"]).arg(dir.path()))?;
        let report: Value = serde_json::from_str(&output)?;
        assert_eq!([&report["phase"]["requests"], &report["phase"]["units"]], [case.requests, case.units]);
        assert_eq!(report["log"]["feedback_joined"], case.requests / 10);
        show("tokenweir", cpu, peak);
        if case.with_jq {
            let (_, cpu, peak) = measure(Command::new("sh").args(["-c", JQ]).arg(&file))?;
            show("zstd | jq", cpu, peak);
        }
    }
    Ok(())
}

impl Case {
    /// Every request is enrolled, a tenth gets feedback, and half the prompts are new. Returns the
    /// requests' size before compression.
    fn write(&self, file: &Path) -> Result<u64> {
        let mut log = BufWriter::with_capacity(1 << 17, zstd::Encoder::new(File::create(file)?, 1)?);
        writeln!(log, "{}", records::design([1, 1]))?;
        let templates = ["warm", "cool"].map(|arm| self.template(arm));
        let (mut rng, mut line, mut size) = (Rng::with_seed(1), Vec::new(), 0);
        for number in 0..self.requests {
            let unit = if number < self.units { number } else { rng.u64(..self.units) };
            let prompt = if rng.bool() { rng.u64(..1000) } else { rng.u64(..) };
            let digest = |of: u64| xxh3_128(&of.to_le_bytes());
            line.clear();
            for piece in &templates[unit as usize % 2] {
                match piece.as_str() {
                    "id" => write!(line, r#""{}""#, records::id(number))?,
                    "unit" => write!(line, r#""{:032x}""#, digest(unit))?,
                    "prompt" => write!(line, r#""{:032x}""#, digest(prompt))?,
                    "answer" => write!(line, r#""{:032x}""#, digest(prompt ^ rng.u64(..3)))?,
                    "number" => write!(line, "{number}")?,
                    "limit" => write!(line, "{}", 256 << rng.u32(..6))?,
                    "tokens" => write!(line, "{}", rng.u32(1..100))?,
                    "ms" => write!(line, "{}.{}", rng.u32(20..2000), rng.u32(..1000))?,
                    text => line.extend(text.as_bytes()),
                }
            }
            log.write_all(&line)?;
            size += line.len() as u64;
            if number % 10 == 0 {
                writeln!(log, "{}", records::feedback(number, "thumbs", rng.bool().into()))?;
            }
        }
        log.into_inner().map_err(|error| error.into_error())?.finish()?;
        Ok(size)
    }

    /// A record's text, and between its pieces the names of what varies.
    fn template(&self, arm: &str) -> Vec<String> {
        let mut record = records::request(0, arm, 0);
        for (pointer, name) in [
            ("/seq", "number"),
            ("/id", "id"),
            ("/experiments/cooler/unit", "unit"),
            ("/params/max_tokens/effective", "limit"),
            ("/usage/cached_tokens", "tokens"),
            ("/usage/completion_tokens", "tokens"),
            ("/prompt_digest", "prompt"),
            ("/answer_digest", "answer"),
            ("/ttft_ms", "ms"),
            ("/duration_ms", "ms"),
        ] {
            if let Some(value) = record.pointer_mut(pointer) {
                *value = json!(format!("${name}$"));
            }
        }
        if self.seeded {
            record["params"]["seed"] =
                json!({"effective": "$number$", "source": "client", "evidence": "sent"});
        }
        format!("{record}\n").replace("\"$", "$").replace("$\"", "$").split('$').map(str::to_owned).collect()
    }
}

/// Its output, CPU time and peak resident bytes.
fn measure(command: &mut Command) -> Result<(String, Duration, u64)> {
    let (mut child, mut output) = (command.stdout(Stdio::piped()).spawn()?, String::new());
    child.stdout.take().ok_or("no output")?.read_to_string(&mut output)?;
    let used = child.wait4()?;
    if !used.status.success() {
        return Err(format!("{command:?} ended with {}", used.status).into());
    }
    Ok((output, used.rusage.utime + used.rusage.stime, used.rusage.maxrss))
}
