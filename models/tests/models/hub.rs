//! Downloads from a mock hub on the loopback interface. The environment variables need a process of their own.
#![cfg(feature = "hub")]

use std::{
    env,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    process::Command,
    sync::{Arc, Mutex},
    thread,
};

use blobmath_models::hub;

use crate::*;

const TEXT: &str = "the whole file";

/// Serves only requests that have the access token. The first download of the file `fails` is cut off, and the second
/// gets an error response.
fn serve(listener: TcpListener, requests: Arc<Mutex<Vec<String>>>) {
    for mut stream in listener.incoming().map(Result::unwrap) {
        let lines = Vec::from_iter(
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|it| !it.is_empty()),
        );
        let mut requests = requests.lock().unwrap();
        let earlier = requests.iter().filter(|it| **it == lines[0]).count();
        requests.push(lines[0].clone());
        let (status, len, body) = match lines[0].split(' ').collect::<Vec<_>>()[..] {
            _ if !lines.iter().any(|it| it.ends_with("Bearer secret")) => (401, 0, ""),
            [_, path, _] if path.ends_with("absent") => (404, 0, ""),
            ["HEAD", ..] => (200, TEXT.len(), ""),
            [_, path, _] if path.ends_with("fails") && earlier < 2 => {
                [(200, TEXT.len(), "the"), (403, 2, "no")][earlier]
            }
            _ => (200, TEXT.len(), TEXT),
        };
        let file = lines[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
        let identity = if status == 404 {
            String::new()
        } else {
            format!("etag: \"{file}\"\r\nx-repo-commit: {}\r\n", "a".repeat(40))
        };
        write!(stream, "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {len}\r\n{identity}\r\n{body}").unwrap();
    }
}

#[test]
fn the_hub_honours_its_variables_and_retries() {
    if let Ok(file) = env::var("FILE_TO_FETCH") {
        let text = hub::optional_file("owner/model", &file)
            .map(|path| path.map(|it| fs::read_to_string(it).unwrap()));
        return println!("fetched {:?}", text.map_err(|error| format!("{error:#}")));
    }
    let (listener, cache, requests) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        tempfile::tempdir().unwrap(),
        Arc::<Mutex<_>>::default(),
    );
    let (endpoint, log) = (format!("http://{}", listener.local_addr().unwrap()), requests.clone());
    thread::spawn(move || serve(listener, log));
    let assert_fetch = |file: &str, variable: (&str, &str), expected: &str, asks: bool| {
        let (mut command, before) =
            (Command::new(env::current_exe().unwrap()), requests.lock().unwrap().len());
        command
            .args(["the_hub_honours", "--nocapture"])
            .env("FILE_TO_FETCH", file)
            .env("HF_ENDPOINT", &endpoint)
            .env("NO_PROXY", "127.0.0.1");
        command
            .env("HF_HUB_CACHE", cache.path())
            .env("HF_TOKEN", "secret")
            .env("HF_HUB_OFFLINE", "0")
            .envs([variable]);
        let printed = String::from_utf8(command.output().unwrap().stdout).unwrap();
        assert!(
            printed.contains(expected) && (requests.lock().unwrap().len() > before) == asks,
            "{file}: {printed}"
        );
    };
    let (plain, offline) = (("HF_TOKEN", "secret"), ("HF_HUB_OFFLINE", "true"));
    assert_fetch("config", ("HF_TOKEN", "wrong"), "set HF_TOKEN", true);
    assert_fetch("config", offline, "Ok(None)", false);
    assert_fetch("config", plain, TEXT, true);
    assert!(cache.path().join("models--owner--model/refs/main").exists());
    assert_fetch("config", plain, TEXT, false);
    assert_fetch("config", offline, TEXT, false);
    assert_fetch("absent", plain, "Ok(None)", true);
    assert_fetch("absent", plain, "Ok(None)", false);
    assert_fetch("fails", plain, TEXT, true);
    assert_fetch("../config", plain, "outside", false);
}
