//! The mock as a client sees it, over a socket.

mod behaviour;
mod load;
mod logprobs;
mod sampling;
mod shapes;

use std::fs;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::runtime::{Builder, Runtime};

use super::reply::merged;
use super::{MockFaults, MockKind, MockOptions};
use crate::proxy::net;

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

struct RunningMock {
    address: SocketAddr,
    log: NamedTempFile,
    _runtime: Runtime,
}

impl RunningMock {
    fn for_engine(engine: MockKind) -> Self {
        Self::with_options(MockOptions { engine, ..MockOptions::default() })
    }

    fn with_options(mut options: MockOptions) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(net::bind(([127, 0, 0, 1], 0).into())).unwrap();
        let address = listener.local_addr().unwrap();
        let log = NamedTempFile::new().unwrap();
        options.log = Some(log.path().into());
        runtime.spawn(super::serve(listener, options, std::future::pending()));
        Self { address, log, _runtime: runtime }
    }

    /// POSTs `body`, or GETs without it.
    fn exchange(&self, path: &str, body: Option<&str>) -> (u16, String) {
        self.exchange_on_rank(None, path, body)
    }

    fn exchange_on_rank(&self, rank: Option<&str>, path: &str, body: Option<&str>) -> (u16, String) {
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
        let url = format!("http://{}{path}", self.address);
        let mut reply = match body {
            Some(body) => {
                let mut post = agent.post(url).header("x-request-id", "r1");
                if let Some(rank) = rank {
                    post = post.header("x-data-parallel-rank", rank);
                }
                post.send(body).unwrap()
            }
            None => agent.get(url).call().unwrap(),
        };
        assert_eq!(reply.headers()["server"], "uvicorn");
        (reply.status().as_u16(), reply.body_mut().read_to_string().unwrap())
    }

    /// Sends `fields` with a prompt that every route understands.
    fn post(&self, path: &str, fields: Value) -> (u16, Value) {
        let (status, reply) = self.exchange(path, Some(&request(fields)));
        (status, serde_json::from_str(&reply).unwrap())
    }

    fn ask(&self, path: &str, fields: Value) -> Value {
        let (status, reply) = self.post(path, fields);
        assert_eq!(status, 200, "{reply}");
        reply
    }

    /// Sends a request and reads nothing. Dropping the result hangs up.
    fn open(&self, path: &str, fields: Value) -> TcpStream {
        let mut client = TcpStream::connect(self.address).unwrap();
        let body = request(fields);
        write!(client, "POST {path} HTTP/1.1\r\nhost: mock\r\ncontent-length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        client
    }

    fn wait_for_metric(&self, metric: &str, value: f64) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while self.metric(metric) != value {
            assert!(Instant::now() < deadline, "{metric} never reached {value}");
        }
    }

    fn last_logged(&self) -> Value {
        serde_json::from_str(fs::read_to_string(&self.log).unwrap().lines().last().unwrap()).unwrap()
    }

    /// Returns the sum of the series with this name.
    fn metric(&self, name: &str) -> f64 {
        let page = self.exchange("/metrics", None).1;
        let series = page.lines().filter(|line| line.starts_with(&format!("{name}{{")));
        series
            .map(|line| line.rsplit_once(' ').unwrap().1.parse().unwrap())
            .reduce(|a: f64, b| a + b)
            .unwrap()
    }
}

fn request(fields: Value) -> String {
    merged(json!({"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "input": "Hi"}), fields)
        .to_string()
}
