//! Load tests: many clients at once, and then an idle server.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    thread,
    time::{Duration, Instant},
};

use crate::server::*;

const CLIENTS: usize = 32;
const WORDS: [&str; 8] = ["river", "seven", "quietly", "the", "engine", "über", "walked", "?"];

pub fn random(seed: impl Hash, below: usize) -> usize {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish() as usize % below
}

/// From 1 to 300 words, most of them short.
pub fn text(index: usize) -> String {
    let len = 1 + random(index, [12, 40, 100, 300][index % 4]);
    Vec::from_iter((0..len).map(|at| WORDS[random((index, at), WORDS.len())])).join(" ")
}

/// Returns each request's latency, or `None` for a 503. Every other answer must be bit for bit what its texts give when
/// embedded alone.
fn client(
    server: &Server,
    id: usize,
    pool: &[(String, Vec<f32>)],
    end: Instant,
) -> Vec<Option<Duration>> {
    let request = |turn: usize| {
        let picks =
            (0..1 + random((id, turn), 3)).map(|at| &pool[random((id, turn, at), pool.len())]);
        let (texts, wanted): (Vec<String>, Vec<Vec<f32>>) = picks.cloned().unzip();
        let start = Instant::now();
        let (status, answer) = server.ask(texts);
        let time = start.elapsed();
        if status == 503 {
            thread::sleep(Duration::from_millis(250));
            return None;
        }
        assert!(status == 200 && embeddings(&answer) == wanted, "{status}");
        Some(time)
    };
    (0..).take_while(|_| Instant::now() < end).map(request).collect()
}

/// Returns the resident MiB at the end of each tenth of the time.
fn load(texts: usize, time: Duration) -> Vec<usize> {
    let server = Server::start(&["--workers", "cpu,cpu", "--queue", "48"]);
    let pool = Vec::from_iter(
        (0..texts).map(text).map(|text| (text.clone(), server.embed(text).concat())),
    );
    let (end, tokens_before) = (Instant::now() + time, server.metric("serve_tokens_total"));
    let (outcomes, resident): (Vec<_>, Vec<usize>) = thread::scope(|scope| {
        let (server, pool) = (&server, &pool);
        let clients = Vec::from_iter(
            (0..CLIENTS).map(|id| scope.spawn(move || client(server, id, pool, end))),
        );
        let sample = |_| {
            thread::sleep(time / 10);
            server.resident_mebibytes()
        };
        let resident = (0..10).map(sample).collect();
        (clients.into_iter().flat_map(|client| client.join().unwrap()).collect(), resident)
    });
    let mut times = Vec::from_iter(outcomes.iter().flatten());
    times.sort();
    let [p50, p99] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    let rate = (server.metric("serve_tokens_total") - tokens_before) / time.as_secs_f64();
    println!(
        "{} right and {} refused, {rate:.0} tokens/s",
        times.len(),
        outcomes.len() - times.len()
    );
    println!("p50 {p50:.0?}, p99 {p99:.0?}, resident MiB {resident:?}");

    // An idle thread has no context switches, so these counters must not change.
    let activity = || {
        thread::sleep(Duration::from_secs(1));
        ["State:", "voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:"]
            .map(|field| server.thread_status("", field))
    };
    let idle = activity();
    assert!(idle[0].iter().all(|state| state.starts_with('S')) && idle == activity(), "{idle:?}");
    resident
}

#[test]
fn every_answer_is_right_or_a_503_and_then_the_server_sleeps() {
    load(16, Duration::from_secs(3));
}

#[test]
#[ignore = "takes five minutes: cargo test --release five_minutes -- --ignored --nocapture"]
fn for_five_minutes_memory_stays_flat() {
    let resident = load(400, Duration::from_secs(300));
    assert!(resident[2..].iter().all(|&later| later <= resident[1] + resident[1] / 20));
}
