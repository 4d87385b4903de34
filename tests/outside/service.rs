//! Serves an ONNX image classifier in int8 from pinned threads, and checks the answers.
//! It was written from the manual alone. `.ci/package` builds it in a crate outside the repository.

use blobmath::onnx::{Extent, Model};
use blobmath::{nn::*, *};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread;

const WORKERS: usize = 2;
const CLIENTS: usize = 3;

/// An image, and where to send its logits.
type Request = (Blob, Sender<Result<Blob>>);

fn classify(model: &Model, image: &Blob) -> Result<Blob> {
    let [logits] = model.run([(model.inputs()[0].name(), image)], [model.outputs()[0].name()])?;
    Ok(logits)
}

/// Answers requests until the queue is closed.
fn work(model: &Model, requests: Receiver<Request>) -> Result<()> {
    let context = Context::builder(Device::cpu()).precision(Precision::Int8);
    context.threads(1).memory_limit(256 << 20).build()?.pin()?;
    for (image, reply) in requests {
        let _ = reply.send(classify(model, &image)); // the client may have left
    }
    Ok(())
}

fn ask(queue: &SyncSender<Request>, image: Blob) -> Result<Blob> {
    let (reply, answer) = channel();
    queue.send((image, reply)).expect("the worker has stopped");
    answer.recv().expect("the worker has stopped")
}

/// Sends each worker a bad request and then a good one, and compares the answers with `expected`.
fn client(queues: &[SyncSender<Request>], image: &Blob, expected: &Blob) -> Result<String> {
    let (mut answers, mut refusal) = (Vec::new(), String::new());
    for queue in queues {
        let error = ask(queue, Blob::zeros([1, 7], DType::F32)?).expect_err("a wrong shape ran");
        assert_eq!(error.kind(), ErrorKind::Shape, "{error}");
        refusal = error.to_string();
        answers.push(ask(queue, image.clone())?);
    }
    let logits = &answers[0];
    for other in &answers[1..] {
        assert_eq!(bits(logits)?, bits(other)?, "the workers disagree");
    }
    let norms = logits.norm(.., 2) * expected.norm(.., 2);
    let cosine = ((logits * expected).sum(..) / norms).item()?;
    assert!(cosine > 0.99, "the cosine with the f32 answer is {cosine}");
    Ok(format!("same bits from all workers, cosine {cosine:.6}, refused: {refusal}"))
}

fn bits(blob: &Blob) -> Result<Vec<u32>> {
    Ok(blob.to_vec::<f32>()?.into_iter().map(f32::to_bits).collect())
}

fn main() -> Result<()> {
    let path = std::env::args().nth(1).expect("usage: service MODEL.onnx");
    let (exact, mut served) = (Model::open(&path)?, Model::open(&path)?);
    served.prepare(Precision::Int8)?;
    let is_int8 = |(_, weight): &(_, &Blob)| weight.encoding() == Some(Encoding::I8);
    assert!(served.named().iter().any(is_int8), "no layer of this model suits int8");

    // A dynamic batch gets one image, and any other dynamic axis 32 pixels.
    let input = &exact.inputs()[0];
    let extents = input.shape().expect("the input has no shape").iter().enumerate();
    let sizes = extents.map(|(axis, extent)| match extent {
        Extent::Fixed(size) => *size,
        _ if axis == 0 => 1,
        _ => 32,
    });
    let shape: Vec<usize> = sizes.collect();
    println!("serving {input} as {shape:?}");
    current::seed(0)?;

    // Each worker has its own queue, so that a client can put the same request to all of them.
    let (exact, served) = (&exact, &served);
    thread::scope(|scope| {
        let (queues, inboxes): (Vec<_>, Vec<_>) = (0..WORKERS).map(|_| sync_channel(2)).unzip();
        for inbox in inboxes {
            scope.spawn(move || work(served, inbox).unwrap());
        }
        for _ in 0..CLIENTS {
            let image = Blob::gaussian(&shape[..], 0, 1)?;
            let (queues, expected) = (queues.clone(), classify(exact, &image)?);
            scope.spawn(move || println!("{}", client(&queues, &image, &expected).unwrap()));
        }
        Ok(())
    })
}
