//! Tests of the responses to valid embedding requests.

use std::{process::Command, thread};

use base64::{Engine, prelude::BASE64_STANDARD};
use blobmath::{Context, Device, io};
use serde_json::json;

use crate::server::*;

/// The fixtures come from `tests/reference.py`.
fn agrees_with_pytorch(device: &str) {
    let texts: Vec<String> = serde_json::from_str(include_str!("fixtures/texts.json")).unwrap();
    let pytorch = io::load_safetensors("tests/serving/fixtures/pytorch.safetensors").unwrap();
    let server = Server::start(&["--workers", device]);
    let (_, answer) = server.ask(texts.clone());
    let together = embeddings(&answer);
    let wanted = pytorch["embeddings"].as_slice::<f32>().unwrap();
    assert_eq!((together.len(), together.concat().len()), (texts.len(), wanted.len()));
    let errors = together.iter().flatten().zip(wanted).map(|(got, wanted)| (got - wanted).abs());
    let worst = errors.max_by(f32::total_cmp).unwrap();
    println!("on {device}, the greatest difference from PyTorch is {worst:e}");
    assert!(worst < 1e-4);
    let tokens = pytorch["tokens"].as_slice::<u64>().unwrap();
    assert_eq!(answer["usage"]["prompt_tokens"], tokens.iter().sum::<u64>());

    // cuBLAS picks its order of summation by the size of the batch.
    let allowed = if device.starts_with("cuda") { 1e-6 } else { 0.0 };
    for index in [0, 2, 5, 10] {
        let alone = server.embed(texts[index].clone()).concat();
        assert!(
            alone.iter().zip(&together[index]).all(|(x, y)| (x - y).abs() <= allowed),
            "text {index}"
        );
    }
}

fn is_present(device: &str) -> bool {
    Context::new(device.parse::<Device>().unwrap()).is_ok()
}

#[test]
fn in_bf16_and_int8_they_are_near_whatever_the_batch() {
    let texts: Vec<String> = serde_json::from_str(include_str!("fixtures/texts.json")).unwrap();
    let pytorch = io::load_safetensors("tests/serving/fixtures/pytorch.safetensors").unwrap();
    let wanted = pytorch["embeddings"].as_slice::<f32>().unwrap();
    for (precision, least) in [("bf16", 0.9999), ("int8", 0.998)] {
        let server = Server::start(&["--precision", precision]);
        let together = server.embed(texts.clone());
        for (got, wanted) in together.iter().zip(wanted.chunks(together[0].len())) {
            let cosine: f32 = got.iter().zip(wanted).map(|(x, y)| x * y).sum();
            assert!(cosine > least, "{precision}: {cosine}");
            assert!(precision == "bf16" || cosine < 0.99999, "nothing was rounded");
        }
        assert_eq!(server.embed(texts[2].clone()).concat(), together[2]);
    }
}

#[test]
fn on_the_cpu_they_are_pytorchs_whatever_the_batch() {
    agrees_with_pytorch("cpu");
}

#[test]
fn on_opencl_they_are_pytorchs_whatever_the_batch() {
    if is_present("opencl:0") {
        agrees_with_pytorch("opencl:0")
    } else {
        skip("there is no OpenCL device")
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_cuda_they_are_pytorchs() {
    agrees_with_pytorch("cuda:0");
}

#[test]
fn the_answer_has_openais_form() {
    let server = Server::start(&[]);
    assert!(server.url.starts_with("http://127.0.0.1:"));
    assert_eq!(answer(server.get("/health")), (200, json!({"status": "ok"})));
    let body = json!({"input": "cat", "encoding_format": "base64", "dimensions": 384, "user": "x"});
    let (_, answer) = answer(server.send(format!("\u{feff}{body:#}\r\n")));
    let floats = server.embed("cat").concat();
    let encoded =
        BASE64_STANDARD.encode(Vec::from_iter(floats.iter().flat_map(|x| x.to_le_bytes())));
    let wanted = json!({
        "object": "list",
        "data": [{"object": "embedding", "index": 0, "embedding": encoded}],
        "model": "sentence-transformers/all-MiniLM-L6-v2",
        "usage": {"prompt_tokens": 3, "total_tokens": 3},
    });
    assert_eq!(answer, wanted);

    let imports = Command::new("python3").args(["-c", "import openai"]).output();
    if !imports.is_ok_and(|output| output.status.success()) {
        return skip("python3 lacks openai");
    }
    let output = Command::new("python3").args(["tests/client.py", &server.url]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(serde_json::from_slice::<Vec<f32>>(&output.stdout).unwrap(), floats);
}

#[test]
fn workers_are_pinned_share_the_weights_and_batch_what_waits() {
    let own = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = own.split("Cpus_allowed_list:").nth(1).unwrap().trim_start();
    let core = allowed.split(|c: char| !c.is_ascii_digit()).next().unwrap();
    let server = Server::start(&["--workers", &format!("cpu@{core},cpu")]);
    assert_eq!(server.thread_status("worker 0", "Cpus_allowed_list:"), [core]);
    // The first worker has packed the weights, and the second found that done.
    assert!(server.metric("blobmath_live_bytes{device=\"cpu\",worker=\"0\"}") > 40e6);
    assert_eq!(server.metric("blobmath_live_bytes{device=\"cpu\",worker=\"1\"}"), 0.0);

    let wanted = server.embed(text_of(100));
    thread::scope(|scope| {
        for _ in 0..24 {
            scope.spawn(|| assert_eq!(server.embed(text_of(100)), wanted));
        }
    });
    assert_eq!(server.metric("serve_texts_total"), 25.0);
    assert_eq!(server.metric("serve_requests_total{status=\"200\"}"), 25.0);
    assert!(server.metric("serve_batches_total") < 25.0);
    for worker in 0..2 {
        assert!(
            server.metric(&format!("serve_batches_total{{device=\"cpu\",worker=\"{worker}\"}}"))
                > 0.0
        );
    }
}
