//! Load tests with chats, embeddings and disconnects at once.

use std::{
    io::{BufRead, BufReader},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    chats::{TINY, request},
    load::{random, text},
    server::*,
};

const CLIENTS: usize = 24;

/// Builds a chat request. Some ask the model to repeat their text, which exercises speculative decoding. Some have a
/// common prefix, and so share cache pages.
fn chat(index: usize) -> Value {
    let opening =
        ["", "Repeat this text, word for word and with nothing else, just as it is written here: "]
            [index % 2];
    let text = String::from_iter(text(index).chars().take(400));
    let options = json!({"stream": true, "seed": index, "temperature": index % 3, "max_tokens": 4 + random(index, 60)});
    request(&format!("{opening}{text}"), options)
}

/// Reads at most `most` chunks of a streamed answer. Returns `None` for a 503.
fn pieces(server: &Server, body: &Value, most: usize) -> Option<Vec<String>> {
    let response = Some(server.chat(body)).filter(|it| it.status() != 503)?;
    assert_eq!(response.status(), 200);
    let lines = BufReader::new(response).lines().map(Result::unwrap);
    let chunks = lines.filter_map(|line| line.strip_prefix("data: ")?.parse::<Value>().ok());
    Some(
        chunks
            .take(most)
            .map(|chunk| chunk["choices"][0].as_object().map(|it| json!(it).to_string()).unwrap())
            .collect(),
    )
}

/// Returns the resident MiB at the end of each tenth of the time.
fn load(models: [&str; 2], chats: usize, time: Duration) -> Vec<usize> {
    let limits = [
        "--workers",
        "cpu,cpu",
        "--chats",
        "8",
        "--queue",
        "20",
        "--cache-tokens",
        "1024",
        "--chat-weights",
        "q4",
    ];
    let server =
        &Server::start(&[&["--model", models[0], "--chat-model", models[1]], &limits[..]].concat());
    let alone = &Vec::from_iter((0..chats).map(|index| {
        (pieces(server, &chat(index), usize::MAX).unwrap(), server.embed(text(index)))
    }));
    let (end, tokens_before) = (Instant::now() + time, server.metric("serve_chat_tokens_total"));
    let client = |id: usize| {
        // Whole chats, hang-ups, embeddings, and refusals.
        let mut counts = [0; 4];
        for turn in (0..).take_while(|_| Instant::now() < end) {
            let (index, kind) = (random((id, turn), chats), [0, 0, 1, 2][random((turn, id, 0), 4)]);
            let ((expected, embedding), most) =
                (&alone[index], if kind == 1 { 1 + turn % 4 } else { usize::MAX });
            let is_right = match kind {
                2 => Some(server.ask(text(index)))
                    .filter(|it| it.0 != 503)
                    .map(|it| embeddings(&it.1) == *embedding),
                _ => pieces(server, &chat(index), most)
                    .map(|got| got == expected[..most.min(expected.len())]),
            };
            assert_ne!(is_right, Some(false), "request {index} of kind {kind}");
            counts[if is_right.is_some() { kind } else { 3 }] += 1;
            thread::sleep(if is_right.is_some() {
                Duration::ZERO
            } else {
                (time / 100).min(Duration::from_millis(250))
            });
        }
        counts
    };
    let (counts, resident) = thread::scope(|scope| {
        let clients = Vec::from_iter((0..CLIENTS).map(|id| scope.spawn(move || client(id))));
        let resident = Vec::from_iter(
            (0..10).map(|_| (thread::sleep(time / 10), server.resident_mebibytes()).1),
        );
        let add = |sums: [usize; 4], own: [usize; 4]| std::array::from_fn(|at| sums[at] + own[at]);
        (clients.into_iter().map(|it| it.join().unwrap()).fold([0; 4], add), resident)
    });
    let rate = (server.metric("serve_chat_tokens_total") - tokens_before) / time.as_secs_f64();
    println!(
        "whole chats, hang-ups, embeddings and 503s: {counts:?}; {rate:.0} tokens/s; resident MiB {resident:?}"
    );
    assert!(!counts[..3].contains(&0));
    while server.metric("serve_queued_texts") + server.metric("serve_chats") > 0.0 {
        thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(server.metric("serve_cache_free_tokens"), 2048.0);
    resident
}

#[test]
fn each_client_gets_what_it_gets_alone() {
    load(["tests/serving/fixtures/tiny", TINY], 12, Duration::from_secs(4));
}

#[test]
#[ignore = "takes ten minutes: cargo test --release ten_minutes -- --ignored --nocapture"]
fn for_ten_minutes_memory_stays_flat() {
    let models = ["sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"];
    let resident = load(models, 100, Duration::from_secs(600));
    assert!(resident[3..].iter().all(|&later| later <= resident[2] + resident[2] / 20));
}
