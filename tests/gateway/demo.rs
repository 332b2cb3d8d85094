//! `demo`. That a scene fails when its story is not true is tested beside it.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::Child;

use tempfile::TempDir;

use crate::harness::*;

/// A demo that has played its scenes and stays up.
pub struct Demo {
    child: Child,
    pub said: String,
}

impl Demo {
    /// Its temporary files go to `dir`.
    pub fn start(args: &[&str], dir: &std::path::Path) -> Self {
        let (output, input) = std::io::pipe().unwrap();
        let mut command = tokenweir(args);
        command.env("TMPDIR", dir).current_dir(dir).stdout(input.try_clone().unwrap()).stderr(input);
        let child = command.spawn().unwrap();
        // It holds the pipe open, which would hide the demo's end.
        drop(command);
        let lines = BufReader::new(output).lines();
        let mut demo = Self { child, said: String::new() };
        for line in lines {
            demo.said += &(line.unwrap() + "\n");
            if demo.said.contains("Every request has a record in") {
                return demo;
            }
        }
        panic!("the demo ended: {}", demo.said);
    }

    /// As by Ctrl-C. Returns the exit status.
    pub fn end(mut self) -> Option<i32> {
        assert_eq!(shell(&format!("kill -INT {}", self.child.id())).0, 0);
        self.child.wait().unwrap().code()
    }

    fn word_after(&self, text: &str) -> &str {
        self.said.split_once(text).unwrap().1.split_whitespace().next().unwrap()
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

pub fn shell(line: &str) -> (i32, String) {
    ran(std::process::Command::new("sh").args(["-c", line]).env("no_proxy", "*").output().unwrap())
}

fn within(dir: &TempDir, args: &str) -> String {
    let (status, said) = ran(tokenweir(&Vec::from_iter(args.split(' '))).current_dir(dir).output().unwrap());
    assert_eq!(status, 0, "{said}");
    said
}

#[test]
fn the_scenes_tell_what_the_log_holds() {
    let dir = TempDir::new().unwrap();
    let said = within(&dir, "demo --requests 200 --audit-dir audit");
    let said = said.split_whitespace().collect::<Vec<_>>().join(" ");
    for told in [
        "MOCK engines",
        "answers 200 OK, and samples at 0.6",
        "did you mean temperature?",
        "with tokenweir temperature 0.7, top_p 0.8",
        "VALID COMPARISON: the arms differed in temperature.",
        "all run at 0.2",
        "prompt tokens cached",
        "repetition_penalty is meant to be 1.0 and runs as 1.3",
        "the engine says temperature 0.7, as it was sent its sampler runs temperature 1.05",
        "the finding `sampler_differs`",
    ] {
        assert!(said.contains(told), "{told} is not in {said}");
    }
    assert!(!said.contains("Left out"), "{said}");
    assert_eq!(within(&dir, "audit list --json --dir audit").lines().count(), 200);
    within(&dir, "audit verify --dir audit");
    assert!(within(&dir, "report cooler --dir audit").contains("VALID"));
}

#[test]
fn it_sends_just_the_requests_that_it_is_given_and_names_the_scenes_that_need_more() {
    for (requests, left_out) in [(1, 6), (44, 2)] {
        let dir = TempDir::new().unwrap();
        let said = within(&dir, &format!("demo --requests {requests} --audit-dir audit"));
        assert_eq!(said.matches("Left out").count(), left_out, "{said}");
        assert_eq!(within(&dir, "audit list --json --dir audit").lines().count(), requests);
    }
}

#[test]
fn beside_busy_ports_it_stays_up_with_traffic_findings_and_a_curl_line_that_works() {
    let held = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [listen, admin] = held.each_ref().map(|listener| listener.local_addr().unwrap());
    let dir = TempDir::new().unwrap();
    let demo =
        Demo::start(&["demo", "--listen", &listen.to_string(), "--admin", &admin.to_string()], dir.path());
    for port in [listen.port(), admin.port()] {
        assert!(demo.said.contains(&format!("Port {port} is busy")), "{}", demo.said);
    }
    let console = demo.word_after("Open the console at ");
    let get = |path: &str| send("GET", &format!("{console}{path}"), &[], "");
    assert_eq!(get("").status, 200);
    let findings = get("api/findings").json();
    let mut codes = Vec::from_iter(findings.as_array().unwrap().iter().map(|found| found["code"].as_str()));
    codes.sort();
    assert_eq!(codes, [Some("drift"), Some("sampler_differs")], "{findings}");
    let requests = || {
        let scrape = get("metrics").text;
        Vec::from_iter(
            scrape.lines().filter(|line| line.starts_with("tokenweir_requests_total")).map(str::to_owned),
        )
    };
    let before = requests();
    eventually(|| (requests() != before).then_some(()));
    let curl = demo.said[demo.said.find("curl ").unwrap()..].split("\n\n").next().unwrap();
    let (status, reply) = shell(curl);
    assert!(status == 0 && reply.contains("200 OK") && reply.contains("did you mean top_p?"), "{reply}");
    let records = demo.word_after("has a record in ").to_owned();
    assert_eq!(demo.end(), Some(0));
    within(&dir, &format!("audit verify --dir {records}"));
}

#[test]
fn a_console_that_nobody_could_open_is_refused() {
    let (status, said) =
        ran(tokenweir(&["demo", "--requests", "1", "--admin", "0.0.0.0:0"]).output().unwrap());
    assert!(status == 2 && said.contains("must be on loopback"), "{said}");
}
