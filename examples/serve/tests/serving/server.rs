//! Starts a server for one test, on a free port of the loopback interface.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Write},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::Duration,
};

use reqwest::blocking::{Body, Client, Response};
use serde_json::{Value, json};

pub struct Server {
    process: Child,
    pub url: String,
    pub client: Client,
}

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_serve"));
    command.args(["--port", "0"]).args(arguments);
    command
}

/// Says why a test cannot run here. Under `.ci/run` that is a failure.
pub fn skip(reason: &str) {
    assert!(env::var_os("BLOBMATH_NO_SKIPS").is_none(), "cannot run: {reason}");
    // Write to stderr directly, because the test harness captures `eprintln!`.
    let _ = writeln!(io::stderr(), "skipped: {reason}");
}

/// A text of `tokens` tokens, counting the two special tokens that enclose every text.
pub fn text_of(tokens: usize) -> String {
    "word ".repeat(tokens - 2)
}

impl Server {
    pub fn start(arguments: &[&str]) -> Server {
        Server::try_to_start(&mut command(arguments)).expect("the server has not started")
    }

    pub fn try_to_start(command: &mut Command) -> Option<Server> {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
        let url = lines.find_map(|line| line.strip_prefix("listening on ").map(String::from));
        let server = Server::new(process, url.unwrap_or_default());
        (!server.url.is_empty()).then_some(server)
    }

    /// Waits for a server whose output cannot be read.
    pub fn once_listening(process: Child, port: u16) -> Server {
        let mut server = Server::new(process, format!("http://127.0.0.1:{port}"));
        while server.client.get(format!("{}/health", server.url)).send().is_err() {
            assert_eq!(server.process.try_wait().unwrap(), None, "the server has exited");
            thread::sleep(Duration::from_millis(10));
        }
        server
    }

    fn new(process: Child, url: String) -> Server {
        let client =
            Client::builder().no_proxy().timeout(Duration::from_secs(600)).build().unwrap();
        Server { process, url, client }
    }

    pub fn send(&self, body: impl Into<Body>) -> Response {
        self.client.post(format!("{}/v1/embeddings", self.url)).body(body).send().unwrap()
    }

    pub fn chat(&self, body: &Value) -> Response {
        self.client.post(format!("{}/v1/chat/completions", self.url)).json(body).send().unwrap()
    }

    pub fn ask(&self, input: impl Into<Value>) -> (u16, Value) {
        answer(self.send(json!({"model": "any", "input": input.into()}).to_string()))
    }

    pub fn embed(&self, input: impl Into<Value>) -> Vec<Vec<f32>> {
        let (status, answer) = self.ask(input);
        assert_eq!(status, 200, "{answer}");
        embeddings(&answer)
    }

    pub fn get(&self, path: &str) -> Response {
        self.client.get(format!("{}{path}", self.url)).send().unwrap()
    }

    /// The sum of the metric samples whose line begins with `start`.
    pub fn metric(&self, start: &str) -> f64 {
        let text = self.get("/metrics").text().unwrap();
        let samples = text.lines().filter(|line| line.starts_with(start));
        let values = samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {start} in {text}"))
    }

    pub fn wait_for_queued_texts(&self) {
        while self.metric("serve_queued_texts") == 0.0 {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// The value of `field` in the `/proc` status of each thread whose name begins with `name`.
    pub fn thread_status(&self, name: &str, field: &str) -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.process.id())).unwrap();
        let statuses =
            threads.filter_map(|it| fs::read_to_string(it.unwrap().path().join("status")).ok());
        let value = |status: String| {
            status.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().into()))
        };
        statuses
            .filter(|status| status.starts_with(&format!("Name:\t{name}")))
            .filter_map(value)
            .collect()
    }

    pub fn resident_mebibytes(&self) -> usize {
        self.thread_status("worker 0", "VmRSS:")[0]
            .trim_end_matches(" kB")
            .parse::<usize>()
            .unwrap()
            >> 10
    }

    pub fn terminate(&self) {
        let kill =
            Command::new("sh").args(["-c", &format!("kill -TERM {}", self.process.id())]).status();
        assert!(kill.unwrap().success());
    }

    pub fn wait(mut self) -> ExitStatus {
        self.process.wait().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

pub fn answer(response: Response) -> (u16, Value) {
    (response.status().as_u16(), response.json().unwrap())
}

pub fn embeddings(answer: &Value) -> Vec<Vec<f32>> {
    let items = answer["data"].as_array().unwrap().iter();
    items.map(|item| serde_json::from_value(item["embedding"].clone()).unwrap()).collect()
}

#[track_caller]
pub fn assert_refusal((status, body): (u16, Value), wanted: u16, cause: &str) {
    let error = body["error"].as_object().unwrap();
    assert_eq!(Vec::from_iter(error.keys()), ["code", "message", "param", "type"]);
    assert!(
        status == wanted && error["message"].as_str().unwrap().contains(cause),
        "{status} {body}"
    );
}
