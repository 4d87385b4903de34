//! Batching, speculative decoding, a full cache, and stop conditions.

use blobmath::{Context, Device, Encoding};
use blobmath_models::{Finish, Refusal, Sampling};

use crate::*;

/// A request whose length and options vary with `index`. Some prompts share a prefix, and all repeat themselves, so that speculation has guesses.
fn request(index: usize) -> Request {
    let len = [5, 300, 40, 90, 17][index % 5];
    let mut request = Request::new((0..len).map(|at| (at % 23 * (1 + index % 3)) as u32).collect());
    (request.max_tokens, request.ignores_end) = (20 + 7 * index, true);
    let (temperature, top_k, top_p) =
        [(0.0, 0, 1.0), (1.0, 0, 1.0), (0.1, 3, 1.0), (0.8, 0, 0.7)][index % 4];
    let repetition_penalty = if index == 6 { 1.3 } else { 1.0 };
    request.sampling = Sampling {
        seed: index as u64,
        temperature,
        top_k,
        top_p,
        repetition_penalty,
        ..Sampling::default()
    };
    request
}

#[test]
fn a_request_gets_the_same_tokens_alone_in_any_batch_and_with_speculation() {
    for weights in [Encoding::F32, Encoding::Q4_0, Encoding::I8] {
        let model = open(CHAT, weights);
        let plain = |index| {
            let mut request = request(index);
            request.speculates = false;
            alone(&model, request)
        };
        let (expected, steps): (Vec<_>, Vec<_>) = (0..12).map(plain).unzip();
        let (guessed, fewer): (Vec<_>, Vec<_>) =
            (0..12).map(|index| alone(&model, request(index))).unzip();
        assert!(
            guessed == expected && fewer.iter().sum::<usize>() < steps.iter().sum(),
            "{fewer:?} {steps:?}"
        );

        // The small cache makes requests wait and pause.
        for (cache, threads) in [(4096, 1), (416, 3)] {
            let mut generator = Generator::new(&model, cache, None).unwrap();
            let (mut got, mut next, mut refusals) = (vec![Vec::new(); 12], 0, 0);
            Context::builder(Device::cpu()).threads(threads).build().unwrap().run(|| {
                while next < 12 || !generator.is_empty() {
                    match (next < 12).then(|| generator.add(request(next), next)) {
                        Some(Ok(())) => next += 1,
                        Some(Err(Refusal::Full)) => refusals += 1,
                        other => assert!(other.is_none(), "{other:?}"),
                    }
                    generator
                        .step()
                        .unwrap()
                        .iter()
                        .for_each(|(index, event)| got[*index].extend(id_of(event)));
                }
            });
            assert!(
                got == expected && (refusals > 0) == (cache < 1000),
                "{weights}, {cache}: {refusals}"
            );
            assert_eq!(generator.available(), cache);
        }
    }
}

#[test]
fn a_short_prompt_does_not_wait_for_a_long_one_and_a_dropped_one_frees_its_pages() {
    let model = open(CHAT, Encoding::F16);
    let mut generator = Generator::new(&model, 2048, None).unwrap();
    generator.add(Request::new(vec![1; 1000]), "long").unwrap();
    generator.add(Request::new(vec![2; 10]), "short").unwrap();
    assert!(matches!(generator.step().unwrap()[..], [("short", Event::Token { .. })]));
    generator.retain(|&tag| tag == "short");
    assert_eq!((generator.len(), generator.available()), (1, 2048 - 16));
}

#[test]
fn an_answer_ends_at_an_end_token_a_stop_string_its_length_or_the_context() {
    let model = open(CHAT, Encoding::F32);
    let answer = |model: &LanguageModel, context: usize, change: &dyn Fn(&mut Request)| {
        let (mut request, mut generator) =
            (request(1), Generator::new(model, context, None).unwrap());
        request.max_tokens = 200;
        change(&mut request);
        generator.add(request, ()).unwrap();
        let (mut all, mut count) = (String::new(), 0);
        loop {
            for ((), event) in generator.step().unwrap() {
                match event {
                    Event::Token { text, .. } => (all, count) = (all + &text, count + 1),
                    Event::Finished { text, reason } => return (all + &text, count, reason),
                    Event::Failed(error) => panic!("{error}"),
                }
            }
        }
    };
    let (whole, count, reason) = answer(&model, 1024, &|_| ());
    assert_eq!((count, reason), (200, Finish::Length));
    assert!(matches!(answer(&model, 304, &|_| ()), (_, 5, Finish::Length)));

    let stop = String::from_iter(whole.chars().skip(40).take(4));
    let (text, _, reason) =
        answer(&model, 1024, &|it| it.stop = vec!["never".into(), stop.clone()]);
    assert_eq!((&text[..], reason), (&whole[..whole.find(&stop).unwrap()], Finish::Stop));
    // The text ends with the start of this stop string, and must still come out whole.
    let almost = format!("{}never", whole.chars().last().unwrap());
    assert_eq!(answer(&model, 1024, &|it| it.stop = vec![almost.clone()]).0, whole);

    let third = alone(&model, request(1)).0[2];
    let folder =
        changed(&[("generation_config.json", &format!(r#"{{"eos_token_id": [{third}]}}"#))]);
    let ending = open(folder.path().to_str().unwrap(), Encoding::F32);
    assert!(matches!(answer(&ending, 1024, &|it| it.ignores_end = false), (_, 3, Finish::Stop)));
}

#[test]
fn a_request_that_cannot_be_answered_is_refused() {
    let model = open(CHAT, Encoding::F32);
    let mut generator = Generator::new(&model, 64, None).unwrap();
    type Change = fn(&mut Request);
    let changes: [(Change, &str); 6] = [
        (|it| it.prompt.clear(), "empty"),
        (|it| it.prompt = vec![1; 65], "65 tokens, but the model's context holds 64"),
        (|it| it.prompt[0] = 258, "the token 258"),
        (|it| it.max_tokens = 0, "max_tokens"),
        (|it| it.stop = vec![String::new()], "stop strings"),
        (|it| it.sampling.top_p = f32::NAN, "top_p"),
    ];
    for (change, cause) in changes {
        let mut request = request(0);
        change(&mut request);
        assert!(
            matches!(generator.add(request, ()), Err(Refusal::Invalid(it)) if it.contains(cause)),
            "{cause}"
        );
    }
    assert!(generator.is_empty() && generator.step().unwrap().is_empty());
}
