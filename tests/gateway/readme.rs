//! The README's commands in its order, with mock engines for its two backends and a free port for the gateway.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::demo::{Demo, shell};
use crate::harness::*;

const BACKENDS: [&str; 2] = ["gpu-1:8000", "gpu-2:8000"];
const MODEL: &str = "Qwen/Qwen3-32B";
const GATEWAY: &str = "http://127.0.0.1:8080";
/// Its TOML blocks are added to this file.
const CONFIG: &str = "gateway.toml";

/// Someone who does what the page says.
struct Reader {
    path: PathBuf,
    /// Until the gateway owns it.
    dir: Option<TempDir>,
    mocks: [Mock; 2],
    gateway: Option<Gateway>,
    /// What was run, by the name of its command.
    done: Vec<String>,
}

impl Reader {
    fn new() -> Self {
        let (dir, mocks) = (TempDir::new().unwrap(), [(); 2].map(|()| Mock::start(&["--model", MODEL])));
        Self { path: dir.path().into(), dir: Some(dir), mocks, gateway: None, done: Vec::new() }
    }

    fn follow(&mut self, page: &str) {
        for block in page.split("\n```").skip(1).step_by(2) {
            let (language, text) = block.split_once('\n').unwrap();
            let with_mocks = |text: String, (name, mock): (&&str, &Mock)| {
                text.replace(name, mock.url.trim_start_matches("http://"))
            };
            let text = BACKENDS.iter().zip(&self.mocks).fold(text.to_owned(), with_mocks);
            match language {
                "sh" => text.replace("\\\n", " ").lines().for_each(|line| self.run(line)),
                "toml" => {
                    let file = fs::File::options().append(true).open(self.path.join(CONFIG));
                    writeln!(file.expect("a TOML block comes after init"), "\n{text}").unwrap();
                }
                "bash" | "shell" | "console" => panic!("commands go in `sh` blocks, which are run: {text}"),
                _ => {}
            }
        }
    }

    fn run(&mut self, line: &str) {
        let words: Vec<_> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
        match words[..] {
            [] | ["cargo", "test" | "install", ..] => {}
            ["cargo", "run", "--", ref args @ ..]
            | ["cargo", "run", "--release", "--", ref args @ ..]
            | ["tokenweir", ref args @ ..]
                if !args.concat().contains(['\'', '"', '|', '<', '>', '&', ';', '$']) =>
            {
                self.tokenweir(args);
                self.done.push(args[0].into());
            }
            ["curl", ..] if line.matches("://").count() == 1 && line.contains(GATEWAY) => {
                self.curl(line);
                self.done.push("curl".into());
            }
            _ => panic!("this test does not know how to run: {line}"),
        }
    }

    fn tokenweir(&mut self, args: &[&str]) {
        match args {
            ["demo"] => assert_eq!(Demo::start(args, &self.path).end(), Some(0)),
            ["serve", args @ ..] => self.gateway = Some(Gateway::start(args, self.dir.take().unwrap())),
            _ => {
                let (status, said) = ran(tokenweir(args).current_dir(&self.path).output().unwrap());
                // One request proves no experiment, and the README says so.
                let is_unproven = args[0] == "report" && status == 1 && said.contains("UNPROVEN");
                assert!(status == 0 || is_unproven, "{args:?} ended with {status}: {said}");
            }
        }
    }

    fn curl(&self, line: &str) {
        let gateway = self.gateway.as_ref().expect("curl comes after serve");
        let before = gateway.entries("request").len();
        let (status, said) = shell(&line.replace(GATEWAY, &gateway.url));
        assert_eq!(status, 0, "{said}");
        assert_eq!(gateway.records(before + 1)[before]["outcome"], "ok", "{said}");
    }
}

#[test]
fn its_commands_lead_to_a_request_under_a_rule_and_in_an_experiment() {
    let mut reader = Reader::new();
    reader.follow(include_str!("../../README.md"));
    for command in ["demo", "init", "check", "serve", "curl", "audit", "report"] {
        assert!(reader.done.iter().any(|done| done == command), "{command} is not in {:?}", reader.done);
    }
    let record = reader.gateway.as_ref().unwrap().records(1).remove(0);
    let ran =
        reader.mocks.iter().flat_map(Mock::log).find(|line| line["request_id"] == record["id"]).unwrap();
    for source in ["model", "arm"] {
        let mut params = record["params"].as_object().unwrap().iter();
        let (param, decided) = params.find(|(_, decided)| decided["source"] == source).expect(source);
        assert_eq!(decided["effective"], ran["params"][param], "{param}");
    }
}

#[test]
#[should_panic(expected = "does not know how to run: make install")]
fn a_line_that_cannot_be_run_fails() {
    Reader::new().follow("Then:\n```sh\ncargo test\nmake install\n```\n");
}
