//! Tests of `/v1/chat/completions`, on the tiny model from the tests of `blobmath-models`, whose tokens are bytes.

use std::{io::Read, process::Command, thread, time::Duration};

use serde_json::{Value, json};

use crate::server::*;

pub const TINY: &str = "../../models/tests/fixtures/chat";

fn start(arguments: &[&str]) -> Server {
    Server::start(&[&["--no-embeddings", "--chat-model", TINY], arguments].concat())
}

/// The template adds 19 tokens to the text.
pub fn request(text: &str, options: Value) -> Value {
    let mut body = json!({"messages": [{"role": "user", "content": text}]});
    body.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
    body
}

fn content(server: &Server, body: &Value) -> String {
    let (status, answer) = answer(server.chat(body));
    assert_eq!(status, 200, "{answer}");
    answer["choices"][0]["message"]["content"].as_str().unwrap().into()
}

#[test]
fn openais_client_chats_streams_and_stops() {
    if !Command::new("python3")
        .args(["-c", "import openai"])
        .output()
        .is_ok_and(|it| it.status.success())
    {
        return skip("Python has no package openai");
    }
    let server = start(&[]);
    let output = Command::new("python3")
        .args(["tests/chat_client.py", &server.url])
        .env("NO_PROXY", "127.0.0.1")
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let seeded =
        |seed: Value| content(&server, &request("Hello", json!({"seed": seed, "max_tokens": 40})));
    assert_eq!(String::from_utf8(output.stdout).unwrap(), seeded(7.into()));
    assert!(seeded(7.into()) != seeded(8.into()) && seeded(Value::Null) != seeded(Value::Null));
}

#[test]
fn what_is_not_honoured_is_refused_by_name() {
    let server = start(&["--cache-tokens", "64"]);
    let options = json!({
        "tools": [{"type": "function"}], "logprobs": true, "logit_bias": {"1": 1}, "response_format": {"type": "json_object"},
        "novelty": 1, "temperature": -1, "top_p": "high", "max_tokens": 0, "stop": [""], "seed": 0.5, "messages": [],
    });
    for (name, value) in options.as_object().unwrap() {
        assert_refusal(answer(server.chat(&request("a", json!({name: value})))), 400, name);
    }
    for (message, cause) in [
        (json!({"role": "tool", "content": "a"}), "`role`"),
        (json!({"role": "user"}), "`content`"),
        (json!({"role": "user", "content": [{"type": "image_url"}]}), "text parts"),
        (json!({"role": "user", "content": "a", "name": "b"}), "`name`"),
    ] {
        assert_refusal(answer(server.chat(&json!({"messages": [message]}))), 400, cause);
    }
    assert_refusal(
        answer(server.chat(&request(&"a".repeat(46), json!({})))),
        400,
        "65 tokens, but the model's context holds 64",
    );
    assert_refusal(server.ask("cat"), 404, "--no-embeddings");
    let defaults = json!({"n": 1, "tools": [], "logprobs": null, "user": "a", "temperature": 0});
    let (status, full) = answer(server.chat(&request(&"a".repeat(45), defaults)));
    assert_eq!(
        (status, &full["usage"]["total_tokens"], &full["choices"][0]["finish_reason"]),
        (200, &json!(65), &json!("length"))
    );
}

#[test]
fn a_full_cache_or_queue_is_a_503_until_a_client_hangs_up() {
    // Each step of this model takes long enough for the first chat to be still running.
    let model = [
        "--no-embeddings",
        "--chat-model",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "--cache-tokens",
        "1024",
    ];
    for (queue, words, cause) in [("1", 1, "queue is full"), ("9", 970, "cache is full")] {
        let server = Server::start(&[&model[..], &["--queue", queue]].concat());
        let endless = json!({"stream": true, "temperature": 100, "seed": 1});
        let mut running = server.chat(&request(
            "Count: one two three four five six seven eight nine ten eleven twelve thirteen",
            endless,
        ));
        running.read_exact(&mut [0; 2000]).unwrap();
        assert_refusal(
            answer(server.chat(&request(&" word".repeat(words), json!({})))),
            503,
            cause,
        );
        drop(running);
        while server.metric("serve_chats") > 0.0 {
            thread::sleep(Duration::from_millis(10));
        }
        assert!(server.metric("serve_chat_tokens_total") < 500.0);
        assert_eq!(
            [server.metric("serve_cache_free_tokens"), server.metric("serve_queued_texts")],
            [1024.0, 0.0]
        );
    }
}

#[test]
fn on_opencl_a_chat_has_the_cpus_tokens() {
    let arguments = ["--no-embeddings", "--chat-model", TINY, "--chat-weights", "f32"];
    let Some(gpu) = Server::try_to_start(command(&arguments).args(["--workers", "opencl:0"]))
    else {
        return skip("there is no OpenCL device");
    };
    let body = request("Hello", json!({"temperature": 0, "max_tokens": 20}));
    assert_eq!(content(&gpu, &body), content(&Server::start(&arguments), &body));
}
