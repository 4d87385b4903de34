//! Tests of bad requests, overload, failures and shutdown.

use std::{
    env, fs,
    io::{self, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    thread,
};

use serde_json::json;

use crate::server::*;

#[test]
fn a_bad_request_is_told_its_cause() {
    let server = Server::start(&[]);
    let many = json!({"input": vec!["x"; 2049]}).to_string();
    let deep = format!("{{\"input\": {}", "[".repeat(100_000));
    for (body, cause) in [
        ("", "not a JSON object"),
        ("{\"input\": \"cut", "line 1 column"),
        ("[\"cat\"]", "not a JSON object"),
        (r#"{"input": "\ud800"}"#, "not a JSON object"),
        (&deep, "recursion limit"),
        ("{}", "`input` is missing"),
        (r#"{"input": ""}"#, "empty string"),
        (r#"{"input": []}"#, "empty list"),
        (r#"{"input": ["a", null]}"#, "at index 1"),
        (r#"{"input": [[101, 102]]}"#, "check_embedding_ctx_length=False"),
        (r#"{"input": 7}"#, "a string or a list"),
        (r#"{"input": "a", "encoding_format": "hex"}"#, "`encoding_format`"),
        (r#"{"input": "a", "dimensions": 64}"#, "must be 384"),
        (&many, "the limit is 2048"),
    ] {
        assert_refusal(answer(server.send(body.to_owned())), 400, cause);
    }
    assert_refusal(server.ask("x".repeat(2 << 20)), 413, "2097152 bytes");
    assert_refusal(answer(server.get("/v1/embeddings")), 405, "GET");
    assert_refusal(answer(server.get("/v1/chat")), 404, "/v1/chat");
    assert_eq!(server.metric("serve_batches_total"), 0.0);
}

#[test]
fn a_full_queue_answers_503_and_then_recovers() {
    let server = Server::start(&["--queue", "16"]);
    thread::scope(|scope| {
        let accepted = scope.spawn(|| server.embed(vec![text_of(256); 16]));
        server.wait_for_queued_texts();
        let refused = server.send(json!({"input": vec!["cat"; 16]}).to_string());
        assert_eq!(refused.headers()["retry-after"], "1");
        assert_refusal(answer(refused), 503, "queue is full");
        assert_eq!(accepted.join().unwrap().len(), 16);
    });
    assert_eq!(server.embed(vec!["cat"; 16]).len(), 16);
    assert_refusal(server.ask(vec!["cat"; 17]), 400, "the limit is 16");
}

#[test]
fn a_failed_batch_fails_only_its_own_requests() {
    let server = Server::start(&["--memory-limit", "1"]);
    let before = server.embed("cat");
    assert_refusal(server.ask(text_of(256)), 500, "memory limit");
    assert_eq!(server.embed("cat"), before);
    assert_eq!(server.metric("serve_failed_batches_total"), 1.0);
    assert_eq!(server.get("/health").status(), 200);
}

/// The engine's test double of the CUDA driver fails with the status code that it reads from a file.
#[test]
#[cfg(target_os = "linux")]
fn a_lost_device_shows_in_the_health_and_the_other_workers_go_on() {
    let folder = tempfile::tempdir().unwrap();
    let within = |name| folder.path().join(name);
    let mut rustc = Command::new("rustc");
    rustc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/cuda_double/lib.rs"));
    rustc.args(["--edition=2024", "--crate-type=cdylib", "-o"]).arg(within("libcuda.so.1"));
    assert!(rustc.status().unwrap().success());
    std::os::unix::fs::symlink("libcuda.so.1", within("libcublas.so.13")).unwrap();
    let path =
        format!("{}:{}", folder.path().display(), env::var("LD_LIBRARY_PATH").unwrap_or_default());
    let mut command = command(&["--workers", "cuda:0,cpu"]);
    command.env("LD_LIBRARY_PATH", path).env("DOUBLE_FAULT", within("fault"));
    command.env("DOUBLE_SKIPS_PRODUCTS", "").env("BLOBMATH_KERNEL_CACHE", "off");
    let Some(server) = Server::try_to_start(&mut command) else {
        return skip("NVRTC is not on the library path");
    };

    assert_eq!(server.get("/health").status(), 200);
    fs::write(within("fault"), "700").unwrap();
    let failure = (0..1000).map(|_| server.ask("cat")).find(|(status, _)| *status != 200);
    assert_refusal(failure.unwrap(), 500, "CUDA_ERROR_ILLEGAL_ADDRESS");
    assert_refusal(answer(server.get("/health")), 503, "lost its device");
    assert!((0..10).all(|_| server.ask("cat").0 == 200));
}

#[test]
fn sigterm_finishes_what_was_accepted_even_beside_a_stalled_client() {
    let server = Server::start(&[]);
    let mut stalled = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    stalled.write_all(b"POST /v1/embeddings HTTP/1.1\r\nHost: ").unwrap();
    thread::scope(|scope| {
        let accepted = scope.spawn(|| server.embed(vec![text_of(256); 8]));
        server.wait_for_queued_texts();
        server.terminate();
        assert_eq!(accepted.join().unwrap().len(), 8);
    });
    assert!(server.wait().success());
}

#[test]
fn a_bad_start_is_explained() {
    let folder = tempfile::tempdir().unwrap();
    let model = ["--model", folder.path().to_str().unwrap()];
    let assert_fails = |arguments: &[&str], cause: &str| {
        let output = command(arguments).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && message.contains(cause), "{message}");
    };
    assert_fails(&["--workers", "cpu,abacus"], "present: cpu");
    assert_fails(&["--workers", "cpu@3-1"], "run backwards");
    assert_fails(&model, "modules.json");
}

#[test]
fn it_serves_although_nobody_reads_its_output() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let mut command = Command::new(env!("CARGO_BIN_EXE_serve"));
    command.args(["--model", "tests/serving/fixtures/tiny", "--port", &port.to_string()]);
    let process = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    assert_eq!(Server::once_listening(process, port).ask("cat").0, 200);
}
