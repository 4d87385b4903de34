//! A sequence of public calls, each on a device and on `reference`.
//!
//! None may panic. An `Err` must change nothing, and an `Ok` must agree with `reference`. Four blobs
//! and the generator carry over from call to call.

mod call;
mod choices;
mod expressions;
mod functions;
mod operands;
mod verdict;

use arbitrary::Unstructured;
use blobmath::*;
use call::Call;
use choices::{Choices, MOST};
use verdict::{Snapshot, Tolerance};

const MEMORY_LIMIT: usize = 8 << 20;

/// Returns each call's function, and whether it succeeded.
pub fn check(device: &Device, bytes: &[u8]) -> Vec<(&'static str, bool)> {
    let mut choices = Choices(Unstructured::new(bytes));
    let threads = choices.pick(&[2, 1, 3]);
    let open = |device: Device| {
        Context::builder(device)
            .threads(threads)
            .seed(0)
            .memory_limit(MEMORY_LIMIT)
            .build()
            .unwrap()
    };
    let mut contexts = [device.clone(), "reference".parse().unwrap()].map(open);
    let (mut blobs, mut calls) = ([(); 4].map(|()| Blob::full([], 1f32).unwrap()), Vec::new());
    while !choices.0.is_empty() {
        let call = Call::new(&mut choices, &mut blobs);
        calls.push((call.function.text, compare(&call, &mut contexts, &mut blobs)));
    }
    calls
}

fn compare(call: &Call, [subject, reference]: &mut [Context; 2], blobs: &mut [Blob; 4]) -> bool {
    let (mut originals, before) = (blobs.clone(), blobs.each_ref().map(Snapshot::of));
    let generator = subject.run(current::rng_state).unwrap();
    let attempt = |context: &mut Context, blobs: &mut [Blob; 4]| {
        let outcome =
            context.run(|| current::set_rng_state(generator).and_then(|()| call.run(blobs)));
        if blobs[3].len() > MOST {
            blobs[3] = Blob::full([], blobs[3].len() as u64).unwrap();
        }
        (outcome, blobs.each_ref().map(Snapshot::of), context.run(current::rng_state).unwrap())
    };
    let [got, expected] = [attempt(subject, blobs), attempt(reference, &mut originals.clone())];
    let fail = |fault: String, blobs: &[Blob; 4]| panic!("{fault}\nin {call}\non {blobs:#?}");

    for (outcome, after, state) in [&got, &expected] {
        if let Err(error) = outcome
            && (after != &before || state != &generator)
        {
            fail(format!("{error:?} changed something"), &originals);
        }
    }
    match [&got.0, &expected.0].map(|outcome| outcome.as_ref().map_err(Error::kind)) {
        // Kernel tables need different amounts of memory, so only one of them may run out.
        [Err(ErrorKind::OutOfMemory), _] | [_, Err(ErrorKind::OutOfMemory)] => {}
        [own, other] if own != other || got.2 != expected.2 => {
            fail(
                format!(
                    "{:?} with the generator at {:?}, not {:?} at {:?}",
                    got.0, got.2, expected.0, expected.2
                ),
                &originals,
            );
        }
        _ if got.1 == expected.1 => {}
        _ => {
            let between = reference.run(|| call.intermediates(&mut originals));
            let between = Vec::from_iter(between.iter().map(Snapshot::of));
            let tolerance = Tolerance::new(call, before.iter().chain(&between));
            for (name, (got, expected)) in ('a'..).zip(got.1.iter().zip(&expected.1)) {
                tolerance
                    .fault(got, expected)
                    .into_iter()
                    .for_each(|fault| fail(format!("in {name}, {fault}"), &originals));
            }
        }
    }
    got.0.is_ok()
}
